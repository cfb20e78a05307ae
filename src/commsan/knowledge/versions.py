"""Versions, and the ones that an image's tag or another package implies."""

import re
from collections.abc import Mapping

from commsan.model.config import JobConfig, Setting
from commsan.model.launch import Written, shape_of

# Those that known bugs and layouts ask about.
PACKAGES = ("torch", "nccl", "megatron-core", "torchtitan", "vllm", "ngc", "cuda-driver")
_ALIASES = {
    "pytorch": "torch",
    "megatron": "megatron-core",
    "megatron-lm": "megatron-core",
    **{f"nvidia-nccl-cu{major}": "nccl" for major in (11, 12, 13)},
}
_IMAGE_TAGS = {
    "ngc": r"(?:pytorch|ngc)[:_+-]v?(2\d\.[01]\d)(?![\d.]*\d)",
    "torch": r"pytorch(?:-training|-inference)?[:_+-]v?([12]\.\d+\.\d+)",
    "vllm": r"vllm(?:-openai)?[:_+-]v?(0\.\d+\.\d+)",
}
# The first NGC PyTorch image built on a snapshot of each torch release.
_TORCH_IN_NGC = {
    (23, 4): "2.1",
    (23, 11): "2.2",
    (24, 2): "2.3",
    (24, 5): "2.4",
    (24, 8): "2.5",
    (24, 11): "2.6",
    (25, 2): "2.7",
    (25, 5): "2.8",
    (25, 9): "2.9",
    (25, 11): "2.10",
}
_NEWEST_NGC = (25, 12)
# What torch's wheels on PyPI pin.
_NCCL_IN_TORCH: dict[tuple[int, ...], str] = {
    (2, 1): "2.18.1",
    (2, 2): "2.19.3",
    (2, 3): "2.20.5",
    (2, 4): "2.20.5",
    (2, 5): "2.21.5",
    (2, 6): "2.21.5",
    (2, 7): "2.26.2",
    (2, 8): "2.27.3",
    (2, 9): "2.27.5",
    (2, 10): "2.27.5",
    (2, 11): "2.28.9",
    (2, 12): "2.29.7",
    (2, 13): "2.29.7",
    (2, 14): "2.30.7",
    (2, 16): "2.32.3",
}


def package_name(name: str) -> str:
    name = name.strip().lower().replace("_", "-")
    return _ALIASES.get(name, name)


def release(version: str | None) -> tuple[int, ...]:
    """Return (2, 9, 0) for "2.9.0a0+git", and () for what is no version.

    `packaging` does not fit. It refuses versions that logs and images give, such as 25.04-py3, and
    it puts 2.9.0a0 before 2.9, whereas NGC's and nightly builds behave as the release they lead to.
    """
    found = re.match(r"v?(\d{1,9}(?:\.\d{1,9})*)", version or "")
    return tuple(map(int, found[1].split("."))) if found else ()


def in_range(version: str, since: str = "", before: str = "") -> bool:
    number = (*release(version), 0, 0)
    return number >= release(since) and (not before or number < release(before))


def versions_of(config: JobConfig) -> dict[str, Setting]:
    """Return the job's versions, with those that follow from them. "ngc" is NVIDIA's image."""
    versions = {package_name(k): v for k, v in config.versions.items() if release(v.value)}

    def imply(package: str, version: str, basis: Setting, tentative: bool = False) -> None:
        origins = basis.origins if isinstance(basis, Written) else ()
        versions.setdefault(package, Written(version, basis.site, version, origins, tentative))

    for package, pattern in _IMAGE_TAGS.items():
        if config.image and (tag := re.search(pattern, shape_of(config.image))):
            imply(package, tag[1], config.image)
    if (marker := config.variables.get("NVIDIA_PYTORCH_VERSION")) and release(marker.value):
        imply("ngc", marker.value or "", marker)
    torch = versions.get("torch")
    if torch and (tag := re.search(r"\.nv(2\d)\.(\d+)", torch.value or "")):
        imply("ngc", f"{tag[1]}.{tag[2]:0>2}", torch)

    if ngc := versions.get("ngc"):
        month = release(ngc.value)[:2]
        snapshots = [version for first, version in _TORCH_IN_NGC.items() if first <= month]
        if snapshots and month <= _NEWEST_NGC:
            imply("torch", f"{snapshots[-1]}.0a0", ngc, tentative=True)
    elif torch and (nccl := _NCCL_IN_TORCH.get(release(torch.value)[:2])):
        imply("nccl", nccl, torch, tentative=True)
    return versions


def nccl_backend(torch: str, environ: Mapping[str, str]) -> str:
    """Return the name of the backend that "nccl" makes. torch 2.16's wheels have only nccl2."""
    choice = environ.get("TORCH_DIST_USE_NCCL2")
    first = "2.14" if choice == "1" else "2.16" if choice == "0" else "2.15"
    return "nccl2" if in_range(torch, first) else "nccl"
