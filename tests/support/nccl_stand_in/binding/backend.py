"""What a process group's `_get_backend` returns: ProcessGroupNCCL, in either generation."""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import torch
from torch.distributed import DistBackendError

from ..model.flight_recorder import Call, Group, Shape
from ..model.operations import Membership, Primitive
from ..model.watchdogs import Place
from . import frames, memory
from .handles import Operation
from .host import Kernel, host
from .requests import Request

DEFAULT_TIMEOUT = timedelta(minutes=10)
_C10_DTYPES = {
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}


@dataclass
class Options:
    is_high_priority_stream: bool = False
    lazy_init: bool = False  # only nccl2 reads it
    _timeout: timedelta = DEFAULT_TIMEOUT


@dataclass
class _Batch:
    requests: list[Request] = field(default_factory=list)
    is_async: bool = True
    # nccl2 launches a collective at once even in a batch, and returns its handle at the end.
    collective: Operation | None = None


class Backend:
    supports_coalescing = True

    def __init__(self, group: Group, key: Hashable, options: Options) -> None:
        self.group, self.options = group, options
        self._everyone = Membership(key, group.rank, len(group.ranks))
        self._connected: set[Hashable] = set()
        self._is_eager = self._is_closed = False
        self._splits = itertools.count()
        self._batch: _Batch | None = None
        if not host.generation.uses_hook:
            self.uid = group.id
        host.ask("open_group", group)

    def name(self) -> str:
        return host.generation.name

    def rank(self) -> int:
        return self._everyone.rank

    def size(self) -> int:
        return self._everyone.size

    @property
    def supports_splitting(self) -> bool:
        is_lazy = host.generation.always_binds_device and self.options.lazy_init
        return not is_lazy or self._is_initialized()

    def _is_initialized(self) -> bool:
        return bool(self._connected)

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout

    def _set_sequence_number_for_group(self) -> None:
        """NCCL starts at 0 on every rank, with no exchange."""

    def _group_start(self) -> None:
        """torch brackets the aborts of all groups, which here cannot block each other."""

    _group_end = _group_start

    def connect_eagerly(self, has_met: bool) -> None:
        """Make the group's communicator now. The members of a split have met in the parent."""
        self._is_eager = True
        alone = Membership((self._everyone.key, self.rank()), 0, 1)
        host.ask("connect", self.group.id, alone if has_met else self._everyone)
        self._connected.add(self._everyone.key)

    def take_part_in_split(self) -> Hashable:
        """Wait for all members, in the new group or not, and return a key for this split."""
        self._connect(self._everyone)
        meeting = self._everyone._replace(key=(self._everyone.key, "split", next(self._splits)))
        host.ask("connect", None, meeting)
        return meeting.key

    def shutdown(self) -> None:
        host.block("drain", self.group.id)
        self._is_closed = True

    def abort(self) -> None:
        host.ask("abort", self.group.id)
        host.collect()
        self._is_closed = True

    def issue(
        self, request: Request, is_async: bool, timeout: timedelta | None
    ) -> Operation | None:
        """Queue a call, and return what its handle is to stand for, if it gets one."""
        if self._is_closed:
            raise DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}.")
        generation, batch = host.generation, self._batch
        # ProcessGroupNCCL ignores the timeout of a single call.
        call = self._describe(request, timeout if generation.uses_hook else None)
        is_barrier = request.names.nccl2 == "barrier"
        if batch and (call.is_p2p or not generation.uses_hook):
            self._record_and_connect(call, "batched", self._everyone)
            batch.requests.append(request)
            batch.is_async = is_async
            return Operation(request.outputs) if generation.always_returns_handle else None
        member = self._communicator_for(request.primitives[0]) if call.is_p2p else self._everyone
        if request.pieces and not generation.uses_hook:
            for piece in _shapes(request.pieces):
                each = dataclasses.replace(call, inputs=[piece], outputs=[piece])
                self._record_and_connect(each, "batched", member)
            call = self._closing(f"{call.op_type}_coalesced", call.op_type)
            ticket = self._record_and_connect(call, "closing", member)
        else:
            ticket = self._record_and_connect(call, "alone", member)
        is_async = is_async and not (is_barrier and generation.uses_hook)
        operation = self._launch([request], call, member, is_async, ticket)
        operation.is_barrier = is_barrier
        if batch:
            batch.collective = operation
        if is_async or generation.always_returns_handle:
            return operation
        if is_barrier:
            host.block("synchronize", host.thread.stream)
        return None

    def start_batch(self) -> None:
        self._batch = _Batch()

    def end_batch(self) -> Operation | None:
        batch, self._batch = self._batch or _Batch(), None
        always_returns_handle = host.generation.always_returns_handle
        if not batch.requests:
            return (batch.collective or Operation([])) if always_returns_handle else None
        call = self._closing("coalesced", "COALESCED")
        ticket = self._record_and_connect(call, "closing", self._everyone)
        operation = self._launch(batch.requests, call, self._everyone, batch.is_async, ticket)
        return operation if batch.is_async or always_returns_handle else None

    def _communicator_for(self, message: Primitive) -> Membership:
        """Return an unbatched message's communicator, and renumber its peer to suit."""
        if self._is_eager or not host.generation.has_peer_communicators:
            return self._everyone
        pair = sorted({self.rank(), message.peer or 0})
        message.peer = pair.index(message.peer or 0)
        return Membership((self._everyone.key, *pair), pair.index(self.rank()), len(pair))

    def _connect(self, member: Membership) -> None:
        if member.key not in self._connected:
            host.ask("connect", self.group.id, member)
            self._connected.add(member.key)

    def _record_and_connect(self, call: Call, place: Place, member: Membership) -> int:
        """The hook runs before the backend, whereas ProcessGroupNCCL records once connected."""
        if not host.generation.uses_hook:
            self._connect(member)
        ticket = host.ask("record", self.group.id, call, place, host.thread.captured is not None)
        self._connect(member)
        return int(ticket)

    def _launch(
        self, requests: list[Request], call: Call, member: Membership, is_async: bool, ticket: int
    ) -> Operation:
        outputs = [tensor for request in requests for tensor in request.outputs]
        tensors = [*outputs, *(tensor for request in requests for tensor in request.inputs)]
        primitives = [primitive for request in requests for primitive in request.primitives]
        kernel = Kernel(self.group.id, member, primitives, memory.buffers_of(tensors), is_async)
        if is_async and not call.is_p2p:
            kernel.stash = tensors
        operation = Operation(outputs, tensors, self.group.id, call.timeout_ms, self._close)
        operation.start(kernel, ticket)
        return operation

    def _close(self) -> None:
        self._is_closed = True

    def _describe(self, request: Request, timeout: timedelta | None) -> Call:
        names = request.names
        title = names.nccl2 if host.generation.uses_hook else names.nccl
        recorded = None if host.generation.uses_hook else request.recorded
        inputs, outputs = recorded or (request.inputs, request.outputs)
        if title == "barrier":  # the hook is shown no tensor
            inputs = outputs = []
        return self._call(title, names.op_type, _shapes(inputs), _shapes(outputs), timeout)

    def _closing(self, title: str, op_type: str) -> Call:
        return self._call(title, op_type, [], [], None)

    def _call(
        self,
        title: str,
        op_type: str,
        inputs: list[Shape],
        outputs: list[Shape],
        timeout: timedelta | None,
    ) -> Call:
        timeout_ms = (timeout or self.options._timeout) // timedelta(milliseconds=1)
        thread = threading.get_ident(), "python"
        title = f"{self.name()}:{title}"
        return Call(title, op_type, inputs, outputs, timeout_ms, frames.callers(), thread)

    Options = Options


def _shapes(tensors: Sequence[torch.Tensor | None]) -> list[Shape]:
    return [Shape((0,), "UNKNOWN_SCALAR") if each is None else _shape(each) for each in tensors]


def _shape(tensor: torch.Tensor) -> Shape:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Shape(tuple(tensor.shape), _C10_DTYPES.get(dtype, dtype.capitalize()))
