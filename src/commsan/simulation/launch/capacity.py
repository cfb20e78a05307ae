"""Refuses a launch that this machine cannot hold, before any rank has started.

The figures are the least that a rank takes, so a launch that passes may still run out later.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import shutil
from typing import NamedTuple

from ...recorder import crowding, format
from ...recorder.options import VARIABLE, Options
from .plan import SPARE_VARIABLE

_OWN_BYTES = 10 << 20  # a rank's threads, and what it makes in joining a group
_COPIED_SHARE = 0.02  # of its template's memory, as Python counts references in place
_TASKS_PER_RANK = 3  # the process, the recorder's thread and the backend's
_DESCRIPTORS_PER_RANK = 2  # in the store's host and in the supervisor
_OTHER_DESCRIPTORS = 64


class DoesNotFit(Exception):
    """Its arguments are a gap's summary and remedy."""


class Footprint(NamedTuple):
    """Bytes of memory."""

    shared: int
    per_rank: int


UNSHARED = Footprint(0, 150 << 20)  # a rank that imports torch for itself


def footprint(templates: int) -> Footprint:
    """Measure this process as a template. A rank starts with a copy of its page tables."""
    sizes = {}
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        sizes = {name: int(n) << 10 for name, n in re.findall(r"(\w+):\s+(\d+) kB", status.read())}
    own = sizes.get("RssAnon", 0)
    return Footprint(own * templates, _OWN_BYTES + sizes.get("VmPTE", 0) + int(own * _COPIED_SHARE))


def check_memory(size: int, needs: Footprint) -> None:
    if spare := int(os.environ.get(SPARE_VARIABLE) or 0):
        what = f"the {spare / 1e9:.1f} GB of free memory, at {needs.per_rank / 1e6:.0f} MB or more"
        _check(
            size, (spare - needs.shared) // needs.per_rank, f"{what} each", "use a larger machine"
        )


def check_limits(size: int) -> None:
    check_memory(size, Footprint(0, _OWN_BYTES))
    spool = Options.decode(os.environ[VARIABLE]).spool
    ring_bytes = format.HEADER_BYTES + crowding.ring_slots(size) * format.SLOT.size
    what = f"the disk of {os.path.dirname(spool)}, at {ring_bytes >> 20} MiB of records each"
    _check(size, shutil.disk_usage(spool).free // ring_bytes, what, "set TMPDIR to a larger one")
    if (tasks := _soft_limit(resource.RLIMIT_NPROC)) and os.getuid():
        _check(size, tasks // _TASKS_PER_RANK, f"the limit of {tasks} processes", "raise ulimit -u")
    if descriptors := _soft_limit(resource.RLIMIT_NOFILE):
        fitting = (descriptors - _OTHER_DESCRIPTORS) // _DESCRIPTORS_PER_RANK
        _check(size, fitting, f"the limit of {descriptors} open files", "raise ulimit -n")


def allow_more_files() -> None:
    """The usual soft limit would stop a few hundred ranks. Children inherit the new one."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
        if 0 < _soft_limit(resource.RLIMIT_NOFILE) < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _soft_limit(kind: int) -> int:
    """Return 0 for none."""
    limit = resource.getrlimit(kind)[0]
    return 0 if limit == resource.RLIM_INFINITY else limit


def _check(size: int, fitting: int, what: str, other_remedy: str) -> None:
    if size > fitting:
        raise DoesNotFit(
            f"{size} ranks do not fit in {what}: at most {max(fitting, 0)} would",
            f"Run fewer ranks, or {other_remedy}.",
        )
