"""What a rank reports of itself: its versions, settings and interfaces."""

import ast
import contextlib
import ipaddress
import os
import re
import socket
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil

from commsan.collect.fabric.workers import Worker
from commsan.knowledge.variables import communication_settings
from commsan.model.probe import Launch, Member
from commsan.version import __version__

_ENGINES = ("vllm", "sglang")
_CUDA_IPC_HANDLE_BYTES = 64


def describe_member(launch: Launch, worker: Worker, timeout_s: float) -> Member:
    described = iter(worker.run("device.describe", timeout_s=timeout_s).items)
    versions: dict[str, str] = next(described, {})
    gpus: int = next(described, 0)
    route = worker.run("store.route", launch, timeout_s=timeout_s).items if launch.master else []
    return Member(
        rank=launch.rank,
        world_size=launch.world_size,
        host=socket.gethostname(),
        local_rank=launch.local_rank,
        gpus=gpus,
        has_gpu_driver=os.path.exists("/dev/nvidiactl"),
        versions={**versions, **_versions(), "commsan": __version__},
        variables={
            name: os.fsencode(value).decode(errors="replace")
            for name, value in communication_settings(os.environ).items()
        },
        interfaces=_interfaces(),
        route=route[0] if route else "",
        vllm_handle_bytes=vllm_handle_bytes(),
    )


def _versions() -> dict[str, str]:
    versions = {}
    for name in _ENGINES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    with contextlib.suppress(OSError):
        banner = Path("/proc/driver/nvidia/version").read_text()
        if driver := re.search(r"\s(\d{3}\.[\d.]+)\s", banner):
            versions["driver"] = driver[1]
    return versions


def _interfaces() -> dict[str, str]:
    found = {}
    with contextlib.suppress(OSError):
        for name, addresses in psutil.net_if_addrs().items():
            for each in addresses:
                if each.family in (socket.AF_INET, socket.AF_INET6) and each.netmask:
                    bits = int(ipaddress.ip_address(each.netmask)).bit_count()
                    found[f"{each.address.partition('%')[0]}/{bits}"] = name
    return found


def vllm_handle_bytes() -> int | None:
    """Return the size that the installed vLLM needs torch's IPC handle to be, if it cares.

    Its source is read, never imported. The version would not do: forks and nightly builds
    took the fix at other times.
    """
    spec = find_spec("vllm")
    for folder in (spec and spec.submodule_search_locations) or ():
        for package in ("distributed/device_communicators", "model_executor/parallel_utils"):
            try:
                tree = ast.parse(Path(folder, package, "custom_all_reduce.py").read_bytes())
            except (OSError, SyntaxError, ValueError):
                continue
            functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
            if any(map(_passes_whole_handle, functions)):
                return _CUDA_IPC_HANDLE_BYTES
    return None


def _passes_whole_handle(function: ast.FunctionDef) -> bool:
    nodes = list(ast.walk(function))
    asks = any(isinstance(node, ast.Attribute) and node.attr == "_share_cuda_" for node in nodes)
    return asks and not any(isinstance(node, ast.Slice) for node in nodes)
