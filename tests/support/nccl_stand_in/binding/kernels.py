"""The CPU kernels of the c10d operators, which pass other backends' calls on to torch's own."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import BarrierOptions
from torch.distributed import ProcessGroup, ReduceOp, Work

from . import frames, reads
from .backend import Backend
from .groups import backend_of
from .handles import Operation
from .requests import BUILDERS, Arguments

_ISSUING = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")
_REFUSED = {
    "recv_any_source_": "recvAnysource",
    "allgather_coalesced_": "allgather_coalesced",
    "monitored_barrier_": "monitoredBarrier",
}


@dataclass
class _PythonCall:
    """A method of ProcessGroup in progress. Its handle cannot travel through C++ and stay ours."""

    options: Any
    has_issued: bool = False
    operation: Operation | None = None


class _Thread(threading.local):
    call: _PythonCall | None = None


_thread = _Thread()
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def install() -> None:
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    places = [*((name, "CPU") for name in (*BUILDERS, *_REFUSED)), ("allreduce_", "SparseCPU")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        for name, key in places:
            library.impl(name, _kernel(name, key), key, with_keyset=True, allow_override=True)
    for name in vars(ProcessGroup).copy():
        if name.startswith(_ISSUING) or name == "barrier":
            frames.replace_method(ProcessGroup, name, _issuing)
    frames.replace_method(ProcessGroup, "_start_coalescing", _starting_batch)
    frames.replace_method(ProcessGroup, "_end_coalescing", _ending_batch)


def _issuing(original: Any) -> Callable[..., Any]:
    def method(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if backend_of(self) is None:
            return original(self, *args, **kwargs)
        if original.__name__ == "send":
            # A host tensor's bytes can be read by anyone. They must not change in flight.
            reads.settle(args)
        elif original.__name__ == "barrier" and not args and not kwargs:
            args = (BarrierOptions(),)
            args[0].device = torch.device("cpu")  # or torch would make a CUDA tensor
        call = _thread.call = _PythonCall(args[-1] if args else None)
        try:
            work = original(self, *args, **kwargs)
        finally:
            _thread.call = None
        if not call.has_issued:
            return work
        return call.operation.for_python() if call.operation else None

    return method


def _starting_batch(original: Any) -> Callable[..., Any]:
    def method(self: ProcessGroup, device_type: torch.device) -> None:
        backend = backend_of(self)
        if backend is None:
            original(self, device_type)
        else:
            backend.start_batch()

    return method


def _ending_batch(original: Any) -> Callable[..., Any]:
    def method(self: ProcessGroup, device_type: torch.device) -> Work | None:
        backend = backend_of(self)
        if backend is None:
            return original(self, device_type)
        operation = backend.end_batch()
        return operation.for_python() if operation else None

    return method


def _kernel(name: str, key: str) -> Callable[..., Any]:
    overload = getattr(torch.ops.c10d, name).default
    original = torch.library.get_kernel(overload, key)
    cuda = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(key.replace("CPU", "CUDA")))
    names = [argument.name for argument in overload._schema.arguments]
    group_at, returns = names.index("process_group"), len(overload._schema.returns)

    def kernel(keyset: torch._C.DispatchKeySet, *args: Any) -> Any:
        group = ProcessGroup.unbox(args[group_at])
        backend = backend_of(group)
        if backend is None:
            reads.settle(args)
            # call_boxed keeps the GIL, which Gloo's threads may want while they hold the lock of
            # its queue. torch's CUDA kernel reaches the same backend, and this call lets it go.
            if _has_one_backend(group):
                return overload._handle.redispatch_boxed(cuda, *args)
            return original.call_boxed(keyset, *args)
        if name in _REFUSED:
            who = "Backend nccl2" if backend.name() == "nccl2" else "ProcessGroupNCCL"
            raise RuntimeError(f"{who} does not support {_REFUSED[name]}")
        call, _thread.call = _thread.call, None
        named = dict(zip(names, args, strict=False))  # torch leaves out trailing defaults
        timeout = named.get("timeout", -1)
        with torch._C.DisableTorchFunction():
            arguments = _arguments(backend, args[0], args[group_at - 1], named, call)
            operation = backend.issue(
                BUILDERS[name](arguments),
                is_async=named.get("async_op", True),
                timeout=timedelta(milliseconds=timeout) if timeout > 0 else None,
            )
        if call:
            call.has_issued, call.operation = True, operation
            work = Operation([]).for_native_code() if operation else None
        else:
            work = (operation or Operation(arguments.outputs)).for_native_code()
            if reads.are_unseen():
                reads.settle(arguments.outputs)
        return Work.boxed(work) if returns == 1 else (args[0], Work.boxed(work))

    return kernel


def _has_one_backend(group: ProcessGroup) -> bool:
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    has_both = cpu in group._device_types and cuda in group._device_types
    return has_both and group._get_backend(cpu) is group._get_backend(cuda)


def _arguments(
    backend: Backend, outputs: Any, inputs: Any, named: dict[str, Any], call: _PythonCall | None
) -> Arguments:
    peer = next((named[name] for name in ("root_rank", "dst", "src") if name in named), 0)
    if not 0 <= peer < backend.size():
        raise ValueError(f"invalid rank: {peer}")
    op, factor = "sum", 1.0
    if "reduce_op" in named:
        op = ReduceOp.RedOpType(named["reduce_op"].op()).name.lower()
    if op == "premul_sum":
        if call is None:
            raise NotImplementedError("the stand-in cannot read PREMUL_SUM's factor from C++")
        factor = float(call.options.reduceOp.factor)
    splits = named.get("output_split_sizes", ()), named.get("input_split_sizes", ())
    place = backend.rank(), backend.size()
    return Arguments(_flat(outputs), _flat(inputs), *place, peer, op, factor, splits)


def _flat(value: Any) -> list[torch.Tensor]:
    return [t for inner in value for t in _flat(inner)] if isinstance(value, list) else [value]
