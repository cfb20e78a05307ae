"""This process's side of its device: what it has launched, and the results still to come."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ....recorder.session import session
from ... import options
from ...errors import as_on_gpu
from ...tensors import marks
from ..model.operations import LAUNCH_QUEUE_DEPTH, Launch, Membership, Primitive, Span
from ..model.results import Item
from ..model.settings import NCCL, Generation, Settings
from ..transport.client import Client, Note
from ..transport.wire import Joining
from . import memory

_STRICT_LAG_S = 5.0
_RUN_VARIABLE = "COMMSAN_RECORDER"  # it names a folder that is the run's own
_MOST_NOTES = 256
# Until a result is collected the host keeps its tensors, so a dry run does not put it off for ever.
_LAUNCHES_PER_COLLECTION = 32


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

    @functools.cached_property
    def targets(self) -> list[Span]:
        """Return the spans that it really writes."""
        return [span for each in self.primitives for span in each.targets if not span.is_large]


class _Thread(threading.local):
    stream = "default"
    # While it captures a graph: kernels to launch, and the places in this list of those waited for.
    captured: list[Kernel | int] | None = None
    sends_objects = False  # it is in one of torch's collectives of pickles, in a dry run


class Host:
    def __init__(self) -> None:
        self.is_installed = self.is_dry_run = False
        self.generation = NCCL
        self.settings = Settings(NCCL)
        self._reset()

    def install(self, generation: Generation, is_dry_run: bool) -> None:
        self.is_installed, self.generation, self.is_dry_run = True, generation, is_dry_run
        os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self.thread = _Thread()
        self.client: Client | None = None
        self.unfinished: dict[int, Kernel] = {}
        self.pending: dict[int, dict[int, Kernel]] = {}  # those among them that write each buffer
        self._numbers = itertools.count()
        self._notes: list[Note] = []
        self._taken_in = 0  # how many of the device's results
        # Results must reach memory in order, and not between an input's copy and its launch.
        self.lock = threading.RLock()

    def _after_fork(self) -> None:
        if self.client:
            self.client.close()
        self._reset()

    def attach(self, world_size: int) -> None:
        """Read the settings with the first group, as torch does."""
        with self.lock:
            if self.client is None:
                self.settings = Settings.read(self.generation, os.environ)
                if self.is_dry_run and session.options.strict:
                    # A read is early only while its call is in flight, as it would be on a GPU.
                    self.settings = dataclasses.replace(self.settings, lag_s=_STRICT_LAG_S)
                folder = os.path.realpath("/proc/self")
                joining = Joining(self.settings, self.is_dry_run, world_size, folder)
                self.client = Client(self._job(), joining)

    def _job(self) -> str:
        """Name what all the ranks share. A dry run may start them from different parents."""
        if self.is_dry_run:
            run = os.environ.get(_RUN_VARIABLE, "") + options.Options.read().test
            return f"{zlib.crc32(run.encode()):x}"
        return os.environ.get("NCCL_STAND_IN_JOB") or f"children-of-{os.getppid()}"

    def is_large(self, tensor: torch.Tensor) -> bool:
        return self.is_dry_run and not self.thread.sends_objects and marks.is_large(tensor)

    def tell(self, request: str, *arguments: object) -> None:
        """Leave a note that concerns no other rank, to go with the next launch or request."""
        with self.lock:
            self._notes.append((request, arguments))
            if len(self._notes) >= _MOST_NOTES:
                self._send_notes()

    def ask(self, request: str, *arguments: object) -> Any:
        return self._send_notes().ask(request, *arguments)[0]

    def learn(self, request: str, *arguments: object) -> Any:
        """Ask, and bring the results of all that has finished into the job's tensors."""
        answer, first, items = self._send_notes().ask(request, *arguments)
        if items:
            self._take_in(first, items)
        return answer

    def block(self, request: str, *arguments: object) -> None:
        self._refuse_if_capturing()
        self.learn(request, *arguments)

    def synchronize(self, stream: str | None) -> None:
        self._refuse_if_capturing()
        if self.unfinished:
            self.learn("synchronize", stream)

    def launch(self, kernel: Kernel, ticket: int | None) -> int:
        sources = [source for primitive in kernel.primitives for source in primitive.sources]
        with self.lock:
            for source in sources:
                memory.read(source, kernel.buffers)
            memory.give_up_large_targets(kernel.primitives, kernel.buffers)
            number, stream = next(self._numbers), self.thread.stream
            self.unfinished[number] = kernel
            for target in kernel.targets:
                self.pending.setdefault(target.buffer, {})[number] = kernel
            launch = Launch(number, kernel.member, kernel.primitives, stream, kernel.is_async)
            self.tell("launch", launch, kernel.group, ticket)
            self._send_notes()
            for source in sources:
                source.data.clear()
        if len(self.unfinished) >= LAUNCH_QUEUE_DEPTH:
            self.block("wait_for_room")
        elif not self.is_dry_run or not (number + 1) % _LAUNCHES_PER_COLLECTION:
            self.learn("collect")
        return number

    def _refuse_if_capturing(self) -> None:
        if self.thread.captured is not None:
            text = "CUDA error: operation not permitted when stream is capturing"
            raise as_on_gpu(RuntimeError(text))

    def _send_notes(self) -> Client:
        if self.client is None:
            raise RuntimeError("this process has made no NCCL group")
        with self.lock:
            notes, self._notes = self._notes, []
            if notes:
                self.client.tell(notes)
        return self.client

    def _take_in(self, first: int, items: list[Item]) -> None:
        """Another thread's answer may have brought some of the same results."""
        finished = []  # freeing their tensors can run the job's code, so that comes last
        with self.lock:
            while self._taken_in - first < len(items):
                item = items[self._taken_in - first]
                self._taken_in += 1
                if isinstance(item, int):
                    finished.append(self._forget(item))
                else:
                    writer = next(iter(self.pending[item.span.buffer].values()))
                    memory.write(item, writer.buffers)
            self.tell("acknowledge", self._taken_in)
        for kernel in finished:
            if kernel.on_finish:
                kernel.on_finish()

    def _forget(self, number: int) -> Kernel:
        kernel = self.unfinished.pop(number)
        for buffer in {target.buffer for target in kernel.targets}:
            del self.pending[buffer][number]
            if not self.pending[buffer]:
                del self.pending[buffer]
        return kernel


host = Host()
