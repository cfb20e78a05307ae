"""What a process group's `_get_backend` returns: ProcessGroupNCCL, in either generation."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NoReturn

import torch
from torch.distributed import DistBackendError, ProcessGroup, Store

from ... import gpus
from ...errors import NotSimulated, as_on_gpu
from ...tensors import marks
from ..model.flight_recorder import Call, Group, Shape
from ..model.operations import Membership, Primitive
from ..model.watchdogs import Place
from . import frames, memory
from .handles import Operation
from .host import Kernel, host
from .requests import Request

DEFAULT_TIMEOUT = timedelta(minutes=10)
NCCL_VERSION = 2, 30, 7
_MOST_DESCRIPTIONS = 4096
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


_UNSET = -(1 << 31)  # as NCCL has it


@dataclass
class Config:
    """It takes any other field too, and none has an effect."""

    blocking: int = _UNSET
    cga_cluster_size: int = _UNSET
    min_ctas: int = _UNSET
    max_ctas: int = _UNSET
    split_share: int = _UNSET
    cta_policy: int = _UNSET
    net_name: str | None = None


@dataclass
class Options:
    is_high_priority_stream: bool = False
    lazy_init: bool = False  # only nccl2 reads it
    _timeout: timedelta = DEFAULT_TIMEOUT
    config: Config = field(default_factory=Config)
    backend: str = "nccl"


@dataclass
class _Batch:
    requests: list[Request] = field(default_factory=list)
    is_async: bool = True
    # nccl2 launches a collective at once even in a batch, and returns its handle at the end.
    collective: Operation | None = None


class Backend:
    supports_coalescing = True

    supports_shrinking = _supports_time_estimate = False
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)

    def __new__(cls, group: object = None, *_: object, **__: object) -> Backend:
        if not isinstance(group, Group):
            raise NotSimulated(
                "a ProcessGroupNCCL that is made without init_process_group or new_group"
            )
        return super().__new__(cls)

    def __init__(self, group: Group, key: Hashable, store: Store, options: Options) -> None:
        self.group, self.store, self.options = group, store, options
        self.bound_device_id: torch.device | None = None  # only if the job has named it
        self.host_group: ProcessGroup | None = None  # the Gloo half of "cpu:gloo,cuda:nccl"
        self._everyone = Membership(key, group.rank, len(group.ranks))
        self._connected: set[Hashable] = set()
        self._is_eager = self._is_closed = False
        self._splits = 0
        self._tickets = itertools.count()
        self._batch: _Batch | None = None
        if not host.generation.uses_hook:
            self.uid = group.id
        host.tell("open_group", group)

    @property
    def takes_host_tensors(self) -> bool:
        return self.host_group is not None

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

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout

    _set_default_timeout = set_timeout

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        """It allows for a slow step, and no timeout counts the time in which a rank computes."""

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def reject(self, method: str) -> NoReturn:
        who = "Backend nccl2" if self.name() == "nccl2" else "ProcessGroupNCCL"
        raise as_on_gpu(RuntimeError(f"{who} does not support {method}"))

    def _not_simulated(self, *_: object, **__: object) -> NoReturn:
        raise NotSimulated("the use of NCCL's backend object for calls, memory or its communicator")

    allreduce = broadcast = send = recv = barrier = _comm_ptr = _not_simulated
    register_mem_pool = deregister_mem_pool = perform_nocolor_split = _not_simulated
    mem_allocator = comm_ptr = property(_not_simulated)

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = device
        if self._everyone.key not in self._connected:
            self.connect_eagerly(has_met=False)

    def _set_sequence_number_for_group(self) -> None:
        """NCCL starts at 0 on every rank, with no exchange."""

    def _group_start(self) -> None:
        """torch brackets the aborts of all groups, which here cannot block each other."""

    _group_end = _group_start

    def connect_eagerly(self, has_met: bool) -> None:
        """Make the group's communicator now. The members of a split have met in the parent."""
        self._is_eager = True
        alone = Membership((self._everyone.key, self.rank()), 0, 1)
        self._connect(alone if has_met else self._everyone)
        self._connected.add(self._everyone.key)

    def take_part_in_split(self) -> Hashable:
        """Wait for all members, in the new group or not, and return a key for this split."""
        self._connect(self._everyone)
        meeting = self._everyone._replace(key=(self._everyone.key, "split", self._splits))
        self._splits += 1
        host.ask("connect", None, meeting)
        return meeting.key

    def shutdown(self) -> None:
        host.block("drain", self.group.id)
        self._is_closed = True

    def abort(self) -> None:
        host.learn("abort", self.group.id)
        self._is_closed = True

    def issue(
        self, request: Request, is_async: bool, timeout: timedelta | None
    ) -> Operation | None:
        """Queue a call, and return what its handle is to stand for, if it gets one."""
        if self._is_closed:
            raise as_on_gpu(
                DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}.")
            )
        generation, batch = host.generation, self._batch
        # ProcessGroupNCCL ignores the timeout of a single call.
        call = self._describe(request, timeout if generation.uses_hook else None)
        is_barrier = request.names.nccl2 == "barrier"
        if batch and (call.is_p2p or not generation.uses_hook):
            self._record_and_connect(call, "batched", self._everyone, request)
            batch.requests.append(request)
            batch.is_async = is_async
            return Operation(request.outputs) if generation.always_returns_handle else None
        member = self._communicator_for(request.primitives[0]) if call.is_p2p else self._everyone
        if request.pieces and not generation.uses_hook:
            for piece in _shapes(request.pieces):
                each = dataclasses.replace(call, inputs=(piece,), outputs=(piece,))
                self._record_and_connect(each, "batched", member, request)
            call = self._closing(f"{call.op_type}_coalesced", call.op_type)
            ticket = self._record_and_connect(call, "closing", member)
        else:
            ticket = self._record_and_connect(call, "alone", member, request)
        is_async = is_async and not (is_barrier and generation.uses_hook)
        operation = self._launch([request], call, member, is_async, ticket)
        operation.is_barrier = is_barrier
        if batch:
            batch.collective = operation
        if is_async or generation.always_returns_handle:
            return operation
        if is_barrier:
            host.synchronize(host.thread.stream)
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

    def _connect(self, member: Membership, request: Request | None = None) -> None:
        if member.key in self._connected:
            return
        gpu = self._gpu_for(request)
        other = host.ask("connect", self.group.id, member, gpu)
        if gpu and other is not None:
            raise as_on_gpu(DistBackendError(_duplicate_gpu(member.rank, other, gpu[1])))
        self._connected.add(member.key)

    def _gpu_for(self, request: Request | None) -> tuple[int, str] | None:
        if not host.is_dry_run:
            return None
        if request and request.names.nccl2 != "barrier":
            tensors = [*request.inputs, *request.outputs]
            if not self.takes_host_tensors and host.thread.sends_objects:
                return gpus.identity(gpus.current())
            is_on_gpu = any(marks.place_of(each) not in (None, marks.HOST) for each in tensors)
            return gpus.gpu_of(tensors) if is_on_gpu or not self.takes_host_tensors else None
        index = request.gpu if request else None
        if index is None and self.bound_device_id:
            index = self.bound_device_id.index
        return None if index is None else gpus.identity(index)

    def _record_and_connect(
        self, call: Call, place: Place, member: Membership, request: Request | None = None
    ) -> int:
        """The hook runs before the backend, whereas ProcessGroupNCCL records once connected."""
        if not host.generation.uses_hook:
            self._connect(member, request)
        is_captured = host.thread.captured is not None
        with host.lock:
            host.tell("record", self.group.id, _with_stack(call), place, is_captured)
            ticket = next(self._tickets)
        self._connect(member, request)
        return ticket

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
        return self._call(title, op_type, (), (), None)

    def _call(
        self,
        title: str,
        op_type: str,
        inputs: Sequence[Shape],
        outputs: Sequence[Shape],
        timeout: timedelta | None,
    ) -> Call:
        timeout_ms = (timeout or self.options._timeout) // timedelta(milliseconds=1)
        return Call(f"{self.name()}:{title}", op_type, inputs, outputs, timeout_ms)

    Options = Options
    NCCLConfig = Config


_descriptions: dict[Hashable, tuple[bytes, object]] = {}


def _with_stack(call: Call) -> bytes:
    """Return a call as Flight Recorder keeps it, pickled. Most calls repeat."""
    stack, thread = list(frames.callers()), threading.get_ident()
    key = call, thread, *[(id(frame.f_code), frame.f_lasti) for frame in stack]
    if (known := _descriptions.get(key)) is None:
        if len(_descriptions) >= _MOST_DESCRIPTIONS:
            _descriptions.clear()
        lines = tuple((f.f_code.co_name, f.f_code.co_filename, f.f_lineno) for f in stack)
        whole = dataclasses.replace(call, frames=lines, thread=(thread, "python"))
        # With the code, so that its ids are not used again.
        known = _descriptions[key] = pickle.dumps(whole), [frame.f_code for frame in stack]
    return known[0]


def _duplicate_gpu(rank: int, other: int, gpu: str) -> str:
    return (
        "NCCL error in: torch/csrc/distributed/c10d/NCCLUtils.cpp, invalid usage (run with "
        f"NCCL_DEBUG=WARN for details), NCCL version {'.'.join(map(str, NCCL_VERSION))}\n"
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
        "Last error:\n"
        f"Duplicate GPU detected : rank {rank} and rank {other} both on CUDA device {gpu}"
    )


def _shapes(tensors: Sequence[torch.Tensor | None]) -> tuple[Shape, ...]:
    return tuple(
        Shape((0,), "UNKNOWN_SCALAR") if each is None else _shape(each) for each in tensors
    )


def _shape(tensor: torch.Tensor) -> Shape:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Shape(tuple(tensor.shape), _C10_DTYPES.get(dtype, dtype.capitalize()))
