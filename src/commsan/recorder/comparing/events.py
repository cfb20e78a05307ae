"""Writes the events of `--check-training` once the device has computed their hashes."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ..fingerprints.event_queue import EventQueue
from ..fingerprints.measure import Measurement
from ..groups.registry import GroupInfo, info_of
from ..session import session
from ..training.steps import progress
from ..writer.stacks import Stack

queue = EventQueue()
os.register_at_fork(after_in_child=queue.__init__)  # type: ignore[misc]


def put(name: str, stacks: dict[str, Stack], **fields: Any) -> None:
    """Each Measurement in `fields`, at any depth, is written as [hash, norm], or as null."""
    journal, step = session.journal, progress.step
    if journal is None:
        return
    measurements: list[Measurement] = []
    _mapped(fields, measurements.append)

    def write() -> None:
        ids = {key: journal.stack_id(stack) for key, stack in stacks.items()}
        values = _mapped(fields, lambda each: each.value and each.value[:2])
        journal.event(name, step=step, **ids, **values)

    queue.when_ready(measurements, write)


def _mapped(value: Any, function: Any) -> Any:
    if isinstance(value, Measurement):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(each, function) for key, each in value.items()}
    return [_mapped(each, function) for each in value] if isinstance(value, list) else value


def comparable(group: Any) -> GroupInfo | None:
    """Return what is known of a group, if it has other members whose records will be at hand."""
    if session.journal is None or type(group) is not ProcessGroup or group.size() < 2:
        return None
    info = info_of(group, session.journal)
    is_fake = any("fake" in backend for backend in info.backends.values())
    return None if not info.key or info.spans_worlds or is_fake else info


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
