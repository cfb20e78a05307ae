"""What the driver says of the job's GPUs: nvidia-smi, and the kernel's Xid lines."""

import contextlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from commsan.collect.snapshot.deadline import Missed, run_tool
from commsan.collect.snapshot.discovery import Candidate

_FIELDS = (
    "index,pci.bus_id,name,driver_version,utilization.gpu,memory.used,memory.total,"
    "temperature.gpu,ecc.errors.uncorrected.volatile.total"
)
_DRIVER_FOLDER = Path("/proc/driver/nvidia/gpus")
_DRIVER_LINE = re.compile(r"\[ *(\d+\.\d+)\] .*(?:Xid \(|NVRM: GPU )")
_ADDRESS = re.compile(r"([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})\b", re.IGNORECASE)
_MOST_LINES = 200


def addresses_in_use(ranks: Sequence[Candidate]) -> set[str]:
    """Return the PCI addresses of the GPUs that the ranks hold open, where the driver tells."""
    held = set()
    for link in (link for rank in ranks for link in Path(f"/proc/{rank.pid}/fd").glob("*")):
        with contextlib.suppress(OSError):
            held.add(os.readlink(link))
    addresses = set()
    for path in _DRIVER_FOLDER.glob("*/information"):
        minor = re.search(r"Device Minor:\s*(\d+)", path.read_text(errors="replace"))
        if minor and f"/dev/nvidia{minor[1]}" in held:
            addresses.add(path.parent.name.partition(".")[0].lower())
    return addresses


def nvidia_smi(addresses: Collection[str]) -> tuple[str, ...]:
    """Its complaints are evidence too: a lost GPU is a line among the others."""
    done = run_tool(["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv"])
    lines = (done.stdout + done.stderr).splitlines()
    return tuple(line for line in lines if line and _concerns(line, addresses))[:_MOST_LINES]


def kernel_lines(addresses: Collection[str], started_s: float) -> tuple[str, ...]:
    """An Xid from before the job began, or from another job's GPU, says nothing of this one."""
    done = run_tool(["dmesg"])
    if done.returncode:
        raise Missed(done.stderr.strip().rpartition(": ")[2] or "dmesg failed")
    since_boot_s = started_s - psutil.boot_time()
    return tuple(
        line
        for line in done.stdout.splitlines()
        if (match := _DRIVER_LINE.match(line)) and float(match[1]) >= since_boot_s
        if "SXid" in line or _concerns(line, addresses)
    )[:_MOST_LINES]


def _concerns(line: str, addresses: Collection[str]) -> bool:
    named = _ADDRESS.search(line)
    return not (named and addresses) or named[1].lower() in addresses
