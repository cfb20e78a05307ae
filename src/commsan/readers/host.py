"""This machine and this environment, as a job started here would find them."""

import os
import resource
import shutil
import socket
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from commsan.knowledge.versions import package_name
from commsan.model.config import JobConfig, Setting
from commsan.model.launch import Fact, Host, JobSpec
from commsan.readers.scripts.envfile import apply_env_file
from commsan.readers.scripts.scope import Scope
from commsan.readers.scripts.text import Text

_PACKAGES = ("torch", "megatron-core", "torchtitan", "vllm", "nvidia-nccl-cu12", "nvidia-nccl-cu13")


def read_host(root: Path = Path("/")) -> JobSpec:
    """`root` holds the /sys, /dev and /etc that are read."""
    adapters = sorted((root / "sys/class/infiniband").glob("*"))
    host = Host(
        name=socket.gethostname(),
        interfaces=_interfaces(),
        rdma_devices={
            adapter.name: any("ACTIVE" in _read(state) for state in adapter.glob("ports/*/state"))
            for adapter in adapters
        },
        open_files=_limit(resource.RLIMIT_NOFILE),
    )
    is_efa = {a.name: Path(os.path.realpath(a / "device/driver")).name == "efa" for a in adapters}
    memlock = _limit(resource.RLIMIT_MEMLOCK)
    facts: dict[Fact, str] = {
        "seen": "yes",
        "efa": "yes" if any(is_efa.values()) else "no",
        "stack": str(_limit(resource.RLIMIT_STACK) or "unlimited"),
        "memlock-bytes": "unlimited" if memlock is None else str(memlock),
    }
    if any(active and not is_efa[name] for name, active in host.rdma_devices.items()):
        facts["infiniband"] = "yes"
    if any((root / "dev").glob("nvidia[0-9]*")):
        facts["gpus"] = "yes"
        facts["numa"] = "yes" if _has_numa(root) else "no"
    if (shm := root / "dev/shm").is_dir():
        facts["shm-bytes"] = str(shutil.disk_usage(shm).total)
    variables = _nccl_conf(root) | {name: Setting(value) for name, value in os.environ.items()}
    return JobSpec(
        config=JobConfig(variables=variables, versions=_versions(), complete=True),
        facts={fact: Setting(value) for fact, value in facts.items()},
        host=host,
    )


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    except OSError:
        return ""


def _limit(kind: int) -> int | None:
    soft = resource.getrlimit(kind)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _has_numa(root: Path) -> bool:
    """Docker's default filter refuses the NUMA calls to a process without CAP_SYS_NICE."""
    if not (root / ".dockerenv").exists():
        return True
    lines = (line.partition(":") for line in _read(root / "proc/self/status").splitlines())
    status = {name: value.strip() for name, _, value in lines}
    sys_nice = 1 << 23
    return status.get("Seccomp") != "2" or bool(int(status.get("CapBnd", "0"), 16) & sys_nice)


def _interfaces() -> dict[str, bool]:
    states = psutil.net_if_stats()
    return {
        name: name in states
        and states[name].isup
        and any(address.family in (socket.AF_INET, socket.AF_INET6) for address in addresses)
        for name, addresses in psutil.net_if_addrs().items()
    }


def _versions() -> dict[str, Setting]:
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package_name(package)] = Setting(metadata.version(package))
    if in_image := os.environ.get("NCCL_VERSION"):
        versions.setdefault("nccl", Setting(in_image))
    return versions


def _nccl_conf(root: Path) -> dict[str, Setting]:
    """Read NCCL's own files. The user's wins over the system's, and the environment over both."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    scope = Scope()
    for path in (root / "etc/nccl.conf", Path(own)):
        apply_env_file(Text.of_file(str(path), _read(path)), scope)
    return {name: one.text.setting(one.site) for name, one in scope.variables.items()}
