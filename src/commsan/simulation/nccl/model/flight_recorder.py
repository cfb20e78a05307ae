"""Flight Recorder's buffer, and its dumps in both formats."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_FORMAT_VERSION = "2.10"


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    dtype: str  # as c10 spells it, such as Float


class Group(NamedTuple):
    id: int
    name: str
    description: str
    ranks: tuple[int, ...]
    rank: int


@dataclass(frozen=True)
class Call:
    """One call of a backend, as Flight Recorder and the watchdog describe it."""

    title: str
    op_type: str
    inputs: Sequence[Shape] = ()
    outputs: Sequence[Shape] = ()
    timeout_ms: int = 600_000
    frames: Sequence[tuple[str, str, int]] = ()  # function, file and line, innermost first
    thread: tuple[int, str] = (0, "")

    @property
    def is_p2p(self) -> bool:
        return self.op_type in ("SEND", "RECV")


@dataclass
class Status:
    last_enqueued_collective: int = -1
    last_started_collective: int = -1  # moves only with TORCH_NCCL_ENABLE_TIMING
    last_completed_collective: int = -1


@dataclass(slots=True)
class Entry:
    call: Call
    group: Group
    collective_seq_id: int
    p2p_seq_id: int
    op_id: int
    created: float
    completed: float | None = None
    retired: bool = False
    record_id: int = -1


class FlightRecorder:
    def __init__(self, capacity: int) -> None:
        self.is_enabled = capacity > 0
        self._entries: deque[Entry] = deque(maxlen=capacity)
        self._recorded = 0
        self._groups: dict[str, dict[str, str]] = {}
        self._described: set[int] = set()
        self._statuses: dict[int, Status] = {}

    def describe(self, group: Group) -> None:
        if self.is_enabled and group.id not in self._described:
            self._described.add(group.id)
            ranks = sys.intern(str(list(group.ranks)))  # every member has the same
            self._groups[group.name] = {
                "name": group.name,
                "desc": group.description,
                "ranks": ranks,
            }

    def record(self, entry: Entry, status: Status) -> None:
        """A group's counters are published with its first entry, so never without a buffer."""
        if self.is_enabled:
            entry.record_id, self._recorded = self._recorded, self._recorded + 1
            self._entries.append(entry)
            self._statuses.setdefault(entry.group.id, status)
            self.describe(entry.group)

    def dump(
        self, as_json: bool, entries: bool = True, frames: bool = True, only_active: bool = False
    ) -> dict[str, Any]:
        counter = str if as_json else int
        document: dict[str, Any] = {
            "version": _FORMAT_VERSION,
            "comm_lib_version": "",
            "pg_config": dict(self._groups),
            "pg_status": {
                str(group): {name: counter(value) for name, value in vars(status).items()}
                for group, status in self._statuses.items()
            },
        }
        if as_json:
            document["nccl_comm_state"] = {}
        if entries:
            listed = [e for e in self._entries if e.completed is None or not only_active]
            if listed or not as_json:
                document["entries"] = [_describe(e, as_json, frames) for e in listed]
        return document


def _describe(entry: Entry, as_json: bool, frames: bool) -> dict[str, Any]:
    call, never = entry.call, 0 if as_json else None
    completed = never if entry.completed is None else int(entry.completed * 1e9)
    described = {
        "record_id": entry.record_id,
        "pg_id": entry.group.id,
        "process_group": (entry.group.name, entry.group.description),
        "thread_id": str(call.thread[0]),
        "thread_name": call.thread[1],
        "collective_seq_id": entry.collective_seq_id,
        "p2p_seq_id": entry.p2p_seq_id,
        "op_id": entry.op_id,
        "profiling_name": call.title,
        "time_created_ns": int(entry.created * 1e9),
        "input_sizes": [list(shape.sizes) for shape in call.inputs],
        "input_dtypes": [shape.dtype for shape in call.inputs],
        "output_sizes": [list(shape.sizes) for shape in call.outputs],
        "output_dtypes": [shape.dtype for shape in call.outputs],
        "state": "scheduled" if entry.completed is None else "completed",
        "time_discovered_started_ns": never,
        "time_discovered_completed_ns": completed,
        "retired": entry.retired,
        "timeout_ms": call.timeout_ms,
        "is_p2p": call.is_p2p,
    }
    if frames and not as_json:
        keys = ("name", "filename", "line")
        described["frames"] = [dict(zip(keys, frame, strict=True)) for frame in call.frames]
    return described
