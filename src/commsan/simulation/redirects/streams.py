"""CUDA's streams, events and graphs, as far as they order communication."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from .. import gpus
from ..nccl import binding as nccl
from ..tensors.kernels import skipping_all
from . import devices
from .replacing import nothing

_numbers = itertools.count()
_streams: dict[str, Stream] = {}


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.stream_id = self.cuda_stream = next(_numbers)
        self.name = f"stream {self.stream_id}" if self.stream_id else nccl.current_stream()
        self.priority = priority
        self._outer: list[Stream] = []

    @property
    def device_index(self) -> int:
        return gpus.current()

    @property
    def device(self) -> Any:
        return devices.Device("cuda", self.device_index)

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer.pop())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        nccl.synchronize_stream(self.name)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


DEFAULT = Stream()


class Event:
    cuda_event = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self._token: Any = None

    def record(self, stream: Stream | None = None) -> None:
        self._token = nccl.record_event((stream or current_stream()).name)

    def wait(self, stream: Stream | None = None) -> None:
        if self._token:
            nccl.wait_event((stream or current_stream()).name, self._token)

    def query(self) -> bool:
        return not self._token or nccl.is_done(self._token)

    def synchronize(self) -> None:
        if self._token:
            nccl.synchronize_event(self._token)

    def elapsed_time(self, end: Event) -> float:
        return 1.0


def current_stream(device: Any = None) -> Stream:
    return _streams.get(nccl.current_stream(), DEFAULT)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _streams.pop(nccl.current_stream(), None)
        _streams[stream.name] = stream
        nccl.set_stream(stream.name)


def use_stream(stream: Stream | None) -> Any:
    return stream or contextlib.nullcontext()


class Graph:
    """`torch.cuda.CUDAGraph`. A replay repeats the captured calls, and computes nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._capturing = contextlib.ExitStack()
        self._calls: Any = None

    def capture_begin(self, *_: Any, **__: Any) -> None:
        self._calls = self._capturing.enter_context(nccl.capture())
        self._capturing.enter_context(skipping_all())

    def capture_end(self) -> None:
        self._capturing.close()

    def replay(self) -> None:
        self._calls.replay()

    reset = instantiate = enable_debug_mode = register_generator_state = pool = nothing


@contextlib.contextmanager
def capture(graph: Graph, pool: Any = None, stream: Any = None, **_: Any) -> Iterator[None]:
    nccl.synchronize()
    with use_stream(stream):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
