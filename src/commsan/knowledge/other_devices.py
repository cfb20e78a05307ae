"""Accelerators other than NVIDIA's: how a log shows one, and what advice holds for it."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from commsan.knowledge.signatures.tables import REMEDIES


class Device(NamedTuple):
    signs: tuple[str, ...]  # only a job on this device prints one of these
    equivalents: Mapping[str, str]  # its own names for NVIDIA's tools and variables
    foreign: str  # a pattern for advice that does not hold on it
    instead: str  # what to say where no advice is left


_NVIDIAS_TOOLS = r"nvidia|NVIDIA|Xid|dcgmi|compute-sanitizer|NVLink"
_ALL_OF_NVIDIAS = rf"{_NVIDIAS_TOOLS}|CUDA|[Cc]uda|cuDNN|NCCL"
DEVICES = {
    "ascend": Device(
        ("torch_npu", "/Ascend/", "vllm_ascend", "HCCL", "NPU function error", "NPU out of"),
        {
            "CUDA_LAUNCH_BLOCKING": "ASCEND_LAUNCH_BLOCKING",
            "CUDA_VISIBLE_DEVICES": "ASCEND_RT_VISIBLE_DEVICES",
            "PYTORCH_CUDA_ALLOC_CONF": "PYTORCH_NPU_ALLOC_CONF",
            "NCCL_SOCKET_IFNAME": "HCCL_SOCKET_IFNAME",
            "torch.cuda.set_device": "torch.npu.set_device",
            " NCCL_DEBUG=WARN": "",
        },
        _ALL_OF_NVIDIAS,
        REMEDIES["read-plog"],
    ),
    "xpu": Device(
        ("intel_extension_for_pytorch", "CCL_WARN|", "CCL_ERROR|", "XPU out of", "torch/xpu/"),
        {
            "CUDA_VISIBLE_DEVICES": "ZE_AFFINITY_MASK",
            "torch.cuda.set_device": "torch.xpu.set_device",
            "NCCL_DEBUG=WARN": "CCL_LOG_LEVEL=warn",
        },
        _ALL_OF_NVIDIAS,
        "Rerun with CCL_LOG_LEVEL=info, and read the first error of any rank.",
    ),
    # RCCL reads NCCL's variables, and PyTorch calls these devices cuda.
    "rocm": Device(
        ("RCCL version", "HIP out of memory", "HIP error", "/opt/rocm", "+rocm"),
        {"CUDA_LAUNCH_BLOCKING=1": "AMD_SERIALIZE_KERNEL=3", "with nvidia-smi": "with rocm-smi"},
        _NVIDIAS_TOOLS,
        "Check the host's GPUs with rocm-smi, and look for amdgpu lines in its dmesg.",
    ),
}
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`a-z])")


def advice_for(device: Device, fixes: Iterable[str]) -> tuple[str, ...]:
    """Return the fixes in the device's own terms, without the sentences that have none."""
    kept = []
    for fix in fixes:
        for name, equivalent in device.equivalents.items():
            fix = fix.replace(name, equivalent)
        sentences = _SENTENCE_END.split(fix)
        # Later sentences lean on the first.
        if not re.search(device.foreign, sentences[0]):
            kept.append(" ".join(s for s in sentences if not re.search(device.foreign, s)))
    return tuple(kept) or (device.instead,)
