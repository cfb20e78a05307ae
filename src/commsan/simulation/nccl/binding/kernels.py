"""The CPU kernels of the c10d operators, which pass other backends' calls on to torch's own."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import BarrierOptions, _create_work_from_future
from torch.distributed import ProcessGroup, Work

from ...errors import NotSimulated, as_on_gpu, is_as_on_gpu
from ...tensors import marks
from . import frames, gloo, handles, reductions, streams
from .backend import Backend
from .groups import backend_of
from .handles import Operation
from .host import host
from .requests import BUILDERS, Arguments, Request, flat

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_ISSUING = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")
_REFUSED = {
    "recv_any_source_": "recvAnysource",
    "allgather_coalesced_": "allgather_coalesced",
}


@dataclass
class _PythonCall:
    """A method of ProcessGroup in progress. Its handle cannot travel through C++ and stay ours."""

    options: Any
    has_issued: bool = False
    operation: Operation | None = None
    replaced_outputs: list[torch.Tensor] | None = None


class _Thread(threading.local):
    call: _PythonCall | None = None


_thread = _Thread()
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do
after_native_call: list[Callable[[list[torch.Tensor]], None]] = []  # each is given the outputs


def install() -> None:
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    places = [*((name, "CPU") for name in (*BUILDERS, *_REFUSED)), ("allreduce_", "SparseCPU")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        for name, key in places:
            if hasattr(torch.ops.c10d, name):
                library.impl(name, _kernel(name, key), key, with_keyset=True)
    for name in vars(ProcessGroup).copy():
        if name.startswith(_ISSUING) or name == "barrier":
            frames.replace_method(ProcessGroup, name, _issuing)
    frames.replace_method(ProcessGroup, "_start_coalescing", _starting_batch)
    frames.replace_method(ProcessGroup, "_end_coalescing", _ending_batch)


def _issuing(original: Any) -> Callable[..., Any]:
    def method(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not ProcessGroup:
            return original(self, *args, **kwargs)
        if original.__name__ == "send":
            # A host tensor's bytes can be read by anyone. They must not change in flight.
            streams.settle(args)
        elif original.__name__ == "barrier":
            args, kwargs = (_on_cpu(*args, **kwargs),), {}
        call = _thread.call = _PythonCall(args[-1] if args else kwargs.get("opts"))
        try:
            work = original(self, *args, **kwargs)
        finally:
            _thread.call = None
        if call.replaced_outputs is not None:
            handles.replaced_outputs[work] = call.replaced_outputs
        if not call.has_issued:
            return work
        return call.operation.for_python() if call.operation else None

    return method


def _on_cpu(opts: Any = None, timeout: timedelta | None = None) -> BarrierOptions:
    """Return a barrier's options, with which torch will not make a CUDA tensor."""
    options = opts if isinstance(opts, BarrierOptions) else BarrierOptions()
    if timeout := opts if isinstance(opts, timedelta) else timeout:
        options.timeout = timeout
    options.device = _CPU
    return options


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
    get_kernel = getattr(torch.library, "get_kernel", None)
    original = get_kernel(overload, key) if get_kernel else None
    cuda = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(key.replace("CPU", "CUDA")))
    names = [argument.name for argument in overload._schema.arguments]
    group_at, returns = names.index("process_group"), len(overload._schema.returns)

    def kernel(keyset: torch._C.DispatchKeySet, *args: Any) -> Any:
        group = ProcessGroup.unbox(args[group_at])
        backend = backend_of(group)
        call, _thread.call = _thread.call, None
        named = dict(zip(names, args, strict=False))  # torch leaves out trailing defaults
        if backend is not None:
            work = _simulate(name, backend, args[0], args[group_at - 1], named, call)
            return work if returns == 1 else (args[0], work)
        streams.settle(args)
        # call_boxed keeps the GIL, which Gloo's threads may want while they hold the lock of its
        # queue. torch's CUDA kernel reaches the same backend, and this call lets it go.
        if original is None or _has_one_backend(group):
            run = functools.partial(overload._handle.redispatch_boxed, cuda)
        else:
            run = functools.partial(original.call_boxed, keyset)
        if not host.is_dry_run or not gloo.is_gloo(group._get_backend(_CPU)):
            return run(*args)
        with torch._C.DisableTorchFunction():
            result, is_replaced = gloo.call(name, named, group, run)
        if not is_replaced:
            return result
        work = result if returns == 1 else result[1]
        if call:
            call.replaced_outputs = flat(args[0])
        elif name == "allreduce_":  # DDP's reducer takes its bucket from the future
            future = handles.holding(args[0], Work.unbox(work).get_future())
            work = Work.boxed(_create_work_from_future(future))
        return work if returns == 1 else (args[0], work)

    return kernel


def _has_one_backend(group: ProcessGroup) -> bool:
    has_both = _CPU in group._device_types and _CUDA in group._device_types
    return has_both and group._get_backend(_CPU) is group._get_backend(_CUDA)


def _simulate(
    name: str,
    backend: Backend,
    outputs: Any,
    inputs: Any,
    named: dict[str, Any],
    call: _PythonCall | None,
) -> Any:
    """Issue a call, and return the boxed handle for C++."""
    timeout, outputs = named.get("timeout", -1), flat(outputs)
    with torch._C.DisableTorchFunction():
        operation = backend.issue(
            _request(name, backend, outputs, flat(inputs), named, call),
            is_async=named.get("async_op", True),
            timeout=timedelta(milliseconds=timeout) if timeout > 0 else None,
        )
    if call:
        call.has_issued, call.operation = True, operation
        return _unused_handle()
    work = (operation or Operation(outputs)).for_native_code()
    for listener in after_native_call:
        listener(outputs)
    return Work.boxed(work)


@functools.cache
def _unused_handle() -> Any:
    return Work.boxed(Operation([]).for_native_code())


def _request(
    name: str,
    backend: Backend,
    outputs: list[torch.Tensor],
    inputs: list[torch.Tensor],
    named: dict[str, Any],
    call: _PythonCall | None,
) -> Request:
    is_on_host = (
        host.is_dry_run and name != "barrier" and any(map(marks.is_on_host, outputs + inputs))
    )
    is_jobs = is_on_host and call and not host.thread.sends_objects and frames.is_jobs_own_call()
    if is_jobs and not backend.takes_host_tensors:
        raise as_on_gpu(RuntimeError("No backend type associated with device type cpu"))
    try:
        if name in _REFUSED:
            backend.reject(_REFUSED[name])
        return BUILDERS[name](_arguments(backend, outputs, inputs, named, call))
    except Exception as error:
        may_be_gloos = is_on_host or all(marks.place_of(each) is None for each in inputs)
        if is_as_on_gpu(error) and backend.takes_host_tensors and may_be_gloos:
            raise NotSimulated(
                "a call that only Gloo takes, in a group that also has NCCL"
            ) from None
        raise


def _arguments(
    backend: Backend,
    outputs: list[torch.Tensor],
    inputs: list[torch.Tensor],
    named: dict[str, Any],
    call: _PythonCall | None,
) -> Arguments:
    peer = next((named[name] for name in ("root_rank", "dst", "src") if name in named), 0)
    if not 0 <= peer < backend.size():
        raise as_on_gpu(ValueError(f"invalid rank: {peer}"))
    reduction: tuple[str, float | None] = "sum", 1.0
    if "reduce_op" in named:
        reduction = reductions.of(named["reduce_op"], call and call.options)
    splits = named.get("output_split_sizes", ()), named.get("input_split_sizes", ())
    place = backend.rank(), backend.size()
    return Arguments(outputs, inputs, *place, peer, *reduction, splits, named.get("device_ids", ()))
