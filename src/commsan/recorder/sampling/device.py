"""What can be learnt of a rank's device without touching it, through Flight Recorder.

Where NCCL's watchdog fills Flight Recorder, listing the entries queries CUDA events with the GIL
held, which can block, and breaks a graph capture on another thread. So only its counters are read.
The entries of torch's generic hook hold no events, and are safe to list.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from typing import Any

import torch

from ...model.backends import traits_of
from .. import flight_recorder
from ..groups.registry import GroupInfo, known_groups
from ..session import DEVICE, DUMPS, contained, session
from ..thread_state import thread_states

_TRUE = ("1", "y", "yes", "t", "true")
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")

_has_memory_statistics = True
being_destroyed: list[GroupInfo] = []  # the call that destroys them waits for their unfinished work


@contained(DEVICE)
def busy_groups(journal_position: int) -> list[str]:
    """Return the groups in which the backend has seen work begin and not end.

    `journal_position` is the rank's last activity, which was a while ago.
    """
    used: dict[str, list[tuple[GroupInfo, str]]] = {}
    for info in (*known_groups.values(), *being_destroyed):
        for device in list(info.devices_used):
            used.setdefault(info.backends.get(device, ""), []).append((info, device))
    busy = []
    for backend, groups in used.items():
        kind = traits_of(backend).flight_recorder
        if kind == "watchdog":
            busy += _by_counters(backend, groups, journal_position)
        elif kind == "hook":
            busy += _by_entries(backend, groups, journal_position)
    return sorted(set(busy))


def _by_counters(backend: str, groups: list[tuple[GroupInfo, str]], position: int) -> list[str]:
    if any(os.environ.get(name, "").lower() in _TRUE for name in _BLOCKING_WAIT):
        _no_counters(backend, "TORCH_NCCL_BLOCKING_WAIT turns its watchdog off")
        return []
    trace = _read(backend, "_dump_nccl_trace_json", position, includeCollectives=False)
    if trace is None:
        return []
    if not (statuses := trace.get("pg_status") or {}):
        _no_counters(backend, "Flight Recorder is off")
    busy = []
    for info, device in groups:
        # A group has none until its first call has reached the backend, which may be under way.
        counters = statuses.get(str(info.uids.get(device)))
        if (
            counters
            and counters["last_enqueued_collective"] != counters["last_completed_collective"]
        ):
            busy.append(info.key_on(device))
    return busy


def _by_entries(backend: str, groups: list[tuple[GroupInfo, str]], position: int) -> list[str]:
    trace = _read(backend, "_dump_fr_trace_json", position, onlyActive=True, backend=backend)
    if trace is None:
        return []
    if not trace.get("pg_status"):
        _no_counters(backend, "Flight Recorder is off")
    entries = trace.get("entries") or ()
    unfinished = Counter(entry["process_group"][0] for entry in entries if not entry["retired"])
    # The hook also leaves an entry open for each call that the backend refused.
    refusals = session.journal.refusals if session.journal else Counter()
    keys = {info.key_on(device): info.name for info, device in groups}
    return [key for key, name in keys.items() if unfinished[name] > refusals[key]]


def _read(name: str, function: str, position: int, /, **options: object) -> dict[str, Any] | None:
    """Return None where it cannot be read now."""
    dump, journal = getattr(torch._C._distributed_c10d, function, None), session.journal
    # torch reads its table of groups without a lock. It writes to it as a communicator is made,
    # and no such call can begin while this thread holds the GIL.
    if journal is None or _is_making_communicator() or journal.last_activity != position:
        return None
    try:
        text = dump(**options)  # type: ignore[misc]
    except TypeError:  # there is no such function, or it takes other arguments
        _no_counters(name, "this torch does not offer them")
        return None
    return dict(json.loads(text))


def _is_making_communicator() -> bool:
    return any(
        thread.connection
        or any(ref.signature.fields["group"].startswith("@") for ref in thread.waiting)
        for thread in list(thread_states.values())
    )


def _no_counters(backend: str, why: str) -> None:
    session.note_gap(f"cannot read {backend}'s counters ({why}), so a stalled device is not seen")


def reserved_bytes() -> int | None:
    global _has_memory_statistics
    if not _has_memory_statistics or not torch.cuda.is_initialized():
        return None
    try:
        devices = range(torch.cuda.device_count())
        return int(max(torch.cuda.memory_reserved(device) for device in devices))
    except Exception as error:  # a pluggable allocator keeps no statistics
        _has_memory_statistics = False
        reason = str(error).partition("\n")[0]
        session.note_gap(f"cannot read the device's memory use: {reason}")
        return None


@contained(DUMPS)
def dump_flight_recorder(is_stopping: bool) -> None:
    """Write the dump of the backend that matters most, if that cannot harm a job that goes on."""
    native: Any = torch._C._distributed_c10d
    infos = (*known_groups.values(), *being_destroyed)
    names = {traits_of(n).flight_recorder: n for info in infos for n in info.backends.values()}
    prefix, journal = flight_recorder.dump_prefix(), session.journal
    if not prefix or journal is None or not torch.distributed.is_initialized():
        return
    if not is_stopping and ("watchdog" in names or _is_making_communicator()):
        return  # the watchdog writes its own if the wait ends in a timeout
    path = f"{prefix}{torch.distributed.get_rank()}"
    try:
        if "watchdog" in names:
            data = native._dump_nccl_trace()
        elif "hook" in names:
            data = native._dump_fr_trace(backend=names["hook"])
        else:
            data = native._dump_fr_trace()
        with open(path + ".part", "wb") as file:
            file.write(data)
        os.replace(path + ".part", path)
    except (AttributeError, TypeError, OSError):
        pass  # the recording is enough for a verdict; a dump only adds to it
