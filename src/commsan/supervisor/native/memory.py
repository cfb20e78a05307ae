"""How much memory a build could take before the kernel would end a process of the job."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of control groups: the line that names ours, its mount, and its limit's file.
_VERSIONS = ((r"0::", "", "memory.max"), (r"\d+:memory:", "memory", "memory.limit_in_bytes"))
_UNRECLAIMABLE = re.compile(r"(?m)^(?:anon|shmem|total_rss) (\d+)")


def spare_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *_spare_in_groups(root)])


def _spare_in_groups(root: Path) -> Iterator[int]:
    """Slurm sets the limit on a group above ours, and a container sees its own as the root."""
    try:
        membership = (root / "proc/self/cgroup").read_text()
    except OSError:
        return
    for line, mount, limit_file in _VERSIONS:
        for ours in map(Path, re.findall(rf"(?m)^{line}/(.*)", membership)):
            for group in (ours, *ours.parents):
                folder = root / "sys/fs/cgroup" / mount / group
                with contextlib.suppress(OSError, ValueError):  # no limit reads as "max"
                    used = _UNRECLAIMABLE.findall((folder / "memory.stat").read_text())
                    yield int((folder / limit_file).read_text()) - sum(map(int, used))
