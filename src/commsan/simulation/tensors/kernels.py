"""One Python kernel on each aten operator, which computes small tensors and skips large ones.

BackendSelect is the last dispatch key before the CPU's, so autograd, autocast and tensor subclasses
have done their part. A torch mode would show in the job, and would hold for one thread only.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import DispatchKey, Tensor

from .. import options
from ..callers import is_called_by_job
from ..nccl import binding as nccl
from . import made_up, marks, operators, reads, skipping
from .marks import HOST, storage_of
from .skipping import Arguments, Keywords, Operator, tensors_in

_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_CPU = DispatchKey.CPU
_IMPLEMENTED = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_SMALLEST_LIMIT = options.current().real_bytes
# Small inputs whose sizes multiply to more than this may give a large result, as a mask does.
_LARGE_PRODUCT = _SMALLEST_LIMIT << 5

_values_of = torch._C.TensorBase.tolist  # unlike the method, it announces no read
_tensor = torch._C._VariableFunctions.tensor
_backends: dict[int, Any] = {}  # by key set
_captures: list[None] = []


def install() -> None:
    made_up.keep_large_allocations_untouched()
    intercept("aten")


def intercept(namespace: str) -> None:
    """Skip the work of these operators on large tensors. None of them may communicate."""
    library = aten_library(namespace)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that _to_copy's kernel is overridden
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith(f"{namespace}::") and _is_intercepted(name):
                library.impl(name, "BackendSelect", _kernel(name), True)


def aten_library(namespace: str = "aten") -> Any:
    """Return a library whose kernels stay registered until the process is gone."""
    library = torch._C._dispatch_library("IMPL", namespace, "")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # threads may run operators to the last
    return library


@contextlib.contextmanager
def skipping_all() -> Iterator[None]:
    """A graph's replays compute nothing here, so whatever it writes is made up."""
    _captures.append(None)
    try:
        yield
    finally:
        _captures.pop()


def _is_intercepted(name: str) -> bool:
    if name == "aten::_to_copy":
        return True
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    is_left_alone = name.removeprefix("aten::").startswith(operators.LEFT_ALONE)
    if is_left_alone or not any(has(name, k) for k in _IMPLEMENTED):
        return False
    if has(name, "BackendSelect") or (
        has(name, "CompositeImplicitAutograd") and not has(name, "CPU")
    ):
        return False
    base, _, overload = name.partition(".")
    arguments = torch._C._get_schema(base, overload).arguments
    types = "".join(str(each.type) for each in arguments)
    is_view = any(each.alias_info and not each.alias_info.is_write for each in arguments)
    return "Tensor" in types and "Device" not in types and not is_view


def _kernel(name: str) -> Callable[..., Any]:
    operator: Operator | None = None  # made at the first call, since most are never called
    run = _SPECIAL.get(name, _run)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal operator, run
        if operator is None:
            operator = Operator(torch._library.utils.lookup_op(name))
            if torch.Tag.inplace_view in operator.overload.tags:
                run = _pass_on
        backend = _backends.get(keys.raw_repr())
        if backend is None:
            backend = _backends[keys.raw_repr()] = (keys & _BELOW).highestPriorityTypeId()
        with torch._C.DisableTorchFunction():
            for at in operator.needs_tensors:
                if type(args[at]) in (int, float, bool, complex):
                    args = _with_tensor_at(at, args)
            if backend != _CPU:
                return operator.call(backend, args, kwargs)
            if run is _read_scalar and is_called_by_job() and not marks.is_on_host(args[0]):
                nccl.synchronize_stream()
            return run(operator, args, kwargs)

    return kernel


def _with_tensor_at(at: int, args: Arguments) -> Arguments:
    other = next((each for each in args if isinstance(each, Tensor)), None)
    dtype = None if other is None else torch.result_type(other, args[at])
    number = _tensor(args[at], dtype=dtype, device=made_up.CPU)
    marks.set_place(number, HOST)
    return (*args[:at], number, *args[at + 1 :])


def _run(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    inputs = tensors_in(kwargs.values(), tensors_in(args, [])) if kwargs else tensors_in(args, [])
    is_made_up, is_skipped, has_large_input, is_on_host = False, bool(_captures), False, True
    for tensor in inputs:
        storage = storage_of(tensor)
        is_made_up = is_made_up or storage.commsan_made_up
        is_on_host = is_on_host and storage.commsan_place == HOST
        if not is_skipped and max(storage.nbytes(), tensor.nbytes) > _SMALLEST_LIMIT:
            if marks.is_hollow(tensor):
                is_skipped = True
            elif marks.is_large(tensor):
                has_large_input = True
                is_skipped = _is_too_costly(operator, tensor, args)

    results = NotImplemented
    if is_skipped or has_large_input or _may_grow(operator, inputs):
        results = _skip(operator, args, kwargs, is_skipped)
    if results is NotImplemented:
        results = _compute(operator, args, kwargs, inputs, is_made_up)
    if is_on_host and not operator.written:
        for tensor in tensors_in((results,), []):
            marks.set_place(tensor, HOST)
    return results


def _is_too_costly(operator: Operator, large: Tensor, args: Arguments) -> bool:
    """A large tensor that is not made up came from a file or from NumPy, or is still empty."""
    if operator.name in operators.LOOKUPS and large is args[0]:
        return False
    return bool(operator.written) or large.dtype.is_floating_point


def _may_grow(operator: Operator, inputs: list[Tensor]) -> bool:
    if operator.written or not 1 < len(inputs) <= 3 or inputs[0].shape == inputs[-1].shape:
        return False
    return math.prod(sorted([each.numel() for each in inputs])[-2:]) > _LARGE_PRODUCT


def _skip(operator: Operator, args: Arguments, kwargs: Keywords, is_certain: bool) -> Any:
    """Return made-up results, or NotImplemented if the operator is to be computed after all."""
    if operator.only_writes:
        return skipping.skip_writing(operator, args, kwargs) if is_certain else NotImplemented
    if is_certain and operator.name in operators.ASSERTIONS:
        return None
    if is_certain and operator.name in ("equal", "allclose"):
        reads.note_made_up_read()
        return args[0].shape == args[1].shape
    layouts = skipping.layouts_of(operator, args, kwargs)
    if layouts is None or not (is_certain or skipping.has_large(layouts)):
        return NotImplemented
    for tensor in tensors_in(operator.targets(args, kwargs), []):
        marks.mark_made_up(storage_of(tensor))
    return skipping.make_results(operator, layouts, args, kwargs)


def _compute(
    operator: Operator, args: Arguments, kwargs: Keywords, inputs: list[Tensor], is_made_up: bool
) -> Any:
    nccl.settle(inputs)
    is_made_up = is_made_up or any(map(marks.is_made_up, inputs))  # a result may have just come
    if not is_made_up:
        return operator.call(_CPU, args, kwargs)
    if operator.name in operators.ASSERTIONS:
        return None
    try:
        results = operator.call(_CPU, args, kwargs)
    except Exception:
        if skipping.layouts_of(operator, args, kwargs) is not None:  # so the shapes are right
            reads.note_made_up_read()
        raise
    if operator.name in operators.DATA_DEPENDENT:
        reads.note_made_up_read()
    if _is_wholly_overwritten(operator, inputs):
        marks.mark_real(storage_of(inputs[0]))
        return results
    for tensor in tensors_in((results, operator.targets(args, kwargs)), []):
        if marks.has_memory(tensor):
            marks.mark_made_up(storage_of(tensor))
            # Made-up values easily give 0/0, and a job that sees a NaN loss stops.
            if tensor.numel() == 1 and not math.isfinite(abs(sum(_values_of(tensor.view(1))))):
                made_up.fill(tensor, 1.0)
    return results


def _is_wholly_overwritten(operator: Operator, inputs: list[Tensor]) -> bool:
    return (
        operator.name in operators.OVERWRITING
        and inputs[0].nbytes == storage_of(inputs[0]).nbytes()
        and not any(map(marks.is_made_up, inputs[1:]))
    )


def _read_scalar(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    tensor = args[0]
    nccl.settle([tensor])
    if marks.is_made_up(tensor):
        if sys._getframe(2).f_code is not Operator.call.__code__:  # else another operator asks
            reads.note_made_up_read()
        if marks.is_hollow(tensor):
            value = made_up.value_for(tensor.dtype)
            return bool(value) if tensor.dtype is torch.bool else value
    return operator.call(_CPU, args, kwargs)


def _convert(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """`_to_copy` is an allocation and a `copy_`. Only a change of dtype stays where it was."""
    is_number = not isinstance(args[0], Tensor)  # the 2 of `x * 2`, on its way to x's dtype
    if is_number and kwargs.get("dtype") is torch.float32 and type(args[0]) is not complex:
        return _tensor(args[0], dtype=torch.float32, device=made_up.CPU)
    try:
        result = operator.call(_CPU, args, kwargs)
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        result = made_up.make(skipping.layouts_of(operator, args, {**kwargs, "device": None}))
    if not is_number and kwargs.get("device") is None and marks.is_on_host(args[0]):
        marks.set_place(result, HOST)
    return result


def _pass_on(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    return operator.call(_CPU, args, kwargs)


_SPECIAL = {"aten::_local_scalar_dense": _read_scalar, "aten::_to_copy": _convert}
