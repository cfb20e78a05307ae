"""This process's side of its device: the current stream, and the results still to come."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..model.operations import Launch, Membership, Primitive, Span
from ..model.settings import NCCL, Generation, Settings
from ..transport.client import Client
from . import memory


@dataclass
class Kernel:
    """Work that is ready to launch, once or, in a graph, many times."""

    group: int
    member: Membership
    primitives: list[Primitive]
    buffers: memory.Buffers
    is_async: bool
    stash: list[torch.Tensor] = field(default_factory=list)  # kept alive until it has finished
    on_finish: Callable[[], None] | None = None


class _Thread(threading.local):
    stream = "default"
    # While it captures a graph: kernels to launch, and the places in this list of those waited for.
    captured: list[Kernel | int] | None = None


class Host:
    def __init__(self) -> None:
        self.is_installed = False
        self.generation = NCCL
        self.settings = Settings(NCCL)
        self._reset()

    def install(self, generation: Generation) -> None:
        self.is_installed, self.generation = True, generation
        os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self.thread = _Thread()
        self.client: Client | None = None
        self.unfinished: dict[int, Kernel] = {}
        self._numbers = itertools.count()
        # Results must reach memory in order, and not between an input's copy and its launch.
        self._lock = threading.RLock()

    def _after_fork(self) -> None:
        if self.client:
            self.client.close()
        self._reset()

    def attach(self) -> None:
        """Read the settings with the first group, as torch does."""
        with self._lock:
            if self.client is None:
                self.settings = Settings.read(self.generation, os.environ)
                self.client = Client(self.settings)

    def ask(self, request: str, *arguments: object) -> Any:
        if self.client is None:
            raise RuntimeError("this process has made no group on the stand-in")
        return self.client.ask(request, *arguments)

    def launch(self, kernel: Kernel, ticket: int | None) -> int:
        with self._lock:
            for primitive in kernel.primitives:
                for source in primitive.sources:
                    memory.read(source, kernel.buffers)
            number, stream = next(self._numbers), self.thread.stream
            self.unfinished[number] = kernel
            launch = Launch(number, kernel.member, kernel.primitives, stream, kernel.is_async)
            has_room = self.ask("launch", launch, kernel.group, ticket)
            for primitive in kernel.primitives:
                for source in primitive.sources:
                    source.data.clear()
            self.collect()
        if not has_room:
            self.block("wait_for_room")
        return number

    def block(self, request: str, *arguments: object) -> None:
        if self.thread.captured is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.ask(request, *arguments)
        self.collect()

    def collect(self) -> None:
        """Bring the results of all that has finished into the job's tensors."""
        with self._lock:
            finished, writes = self.ask("collect")
            buffers = {k: v for each in self.unfinished.values() for k, v in each.buffers.items()}
            for write in writes:
                memory.write(write, buffers)
            for number in finished:
                if on_finish := self.unfinished.pop(number).on_finish:
                    on_finish()

    def settle(self, tensors: list[torch.Tensor]) -> None:
        """Catch up with the current stream, if a result is still to reach one of these tensors.

        A result that this stream has not waited for may or may not have come, as on a GPU.
        """
        stored = {tensor.untyped_storage()._cdata: None for tensor in tensors}
        pending = [span for span in self._pending_writes() if span.buffer in stored]
        if pending and self.thread.captured is None:
            extents = map(memory.extent_of, tensors)
            if any(extent.overlaps(span) for extent in extents for span in pending):
                self.block("synchronize", self.thread.stream)

    def _pending_writes(self) -> Iterator[Span]:
        for kernel in list(self.unfinished.values()):
            for primitive in kernel.primitives:
                yield from primitive.targets


host = Host()


def synchronize() -> None:
    """Wait for all of this rank's streams, as torch.cuda.synchronize() does."""
    if host.client:
        host.block("synchronize", None)


@contextlib.contextmanager
def stream(name: str) -> Iterator[None]:
    """Make the stream of this name the calling thread's current one."""
    outer, host.thread.stream = host.thread.stream, name
    try:
        yield
    finally:
        host.thread.stream = outer
