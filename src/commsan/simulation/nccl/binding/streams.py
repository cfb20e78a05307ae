"""Streams and events, as far as they hold communication."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch

from . import memory
from .host import host

Event = str | None  # None had nothing to wait for

_events = itertools.count()


def current_stream() -> str:
    return host.thread.stream


def set_stream(name: str) -> None:
    host.thread.stream = name


def synchronize() -> None:
    """Wait for all of this rank's streams, as torch.cuda.synchronize() does."""
    host.synchronize(None)


def synchronize_stream(name: str | None = None) -> None:
    host.synchronize(name or host.thread.stream)


def record_event(stream: str) -> Event:
    if not host.unfinished or host.thread.captured is not None:
        return None
    event = f"event {next(_events)}"
    host.tell("follow", event, stream)
    return event


def wait_event(stream: str, event: Event) -> None:
    if event and host.unfinished:
        host.tell("follow", stream, event)


def is_done(event: Event) -> bool:
    return not (event and host.unfinished) or bool(host.learn("is_idle", event))


def synchronize_event(event: Event) -> None:
    if event:
        host.synchronize(event)


def settle(values: Iterable[object]) -> None:
    """Catch up with the current stream, if a result is still to reach one of these tensors.

    They may be in lists, among other values. A result that this stream has not waited for may or
    may not have come afterwards, as on a GPU.
    """
    if host.pending and host.thread.captured is None:
        with torch._C.DisableTorchFunction():
            is_awaited = any(map(_is_awaited, _tensors_in(values)))
        if is_awaited:
            host.synchronize(host.thread.stream)


def _is_awaited(tensor: torch.Tensor) -> bool:
    kernels = host.pending.get(memory.buffer_of(tensor))
    if not kernels:
        return False
    extent = memory.extent_of(tensor)
    return any(extent.overlaps(span) for each in list(kernels.values()) for span in each.targets)


def _tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, list | tuple):
            tensors += _tensors_in(value)
        elif isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
            tensors += _tensors_in(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor) and torch._C._has_storage(value):
            tensors.append(value)
    return tensors
