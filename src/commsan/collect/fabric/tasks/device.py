"""What torch sees here, and whether a rank works on its own."""

import ipaddress
import platform
from collections.abc import Iterator

import psutil
import torch
import torch.distributed as dist

from commsan.collect.fabric.command import Assignment
from commsan.collect.fabric.tasks.group import own_device, pattern, synchronize, team
from commsan.collect.fabric.workers import Doing
from commsan.model.probe import Device, Listener, Reading


def describe() -> Iterator[dict[str, str] | int]:
    """Yield the versions, and then the number of GPUs, which a broken driver can hang on."""
    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    if torch.version.hip:
        versions["rocm"] = torch.version.hip
    if dist.is_nccl_available():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    yield versions
    yield torch.cuda.device_count()


def test(assignment: Assignment) -> Iterator[Reading | Doing]:
    yield Doing("opening the device")
    device = own_device(assignment)
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        yield Device(device.index, found.name, str(getattr(found, "uuid", "")))
    yield Doing("running a kernel")
    data = pattern(0, 1024, device) + 1
    synchronize(device)
    yield Doing(f"starting {assignment.command.backend}")
    with team(assignment):
        dist.all_reduce(data)
        synchronize(device)
        if address := _listening_address():
            yield Listener(address)


def _listening_address() -> str | None:
    """Ask the kernel, rather than guess at the backend's choice. NCCL also uses the loopback."""
    process = psutil.Process()
    try:
        sockets = (getattr(process, "net_connections", None) or process.connections)("tcp")
    except (psutil.Error, OSError):
        return None
    addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    bound = [each for each in map(ipaddress.ip_address, addresses) if not each.is_unspecified]
    return str(min(bound, key=lambda each: each.is_loopback)) if bound else None
