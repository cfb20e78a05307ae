"""Makes any use of a pending result wait for it, since CPU operators run on no stream.

A torch mode would show in the job: it changes which kernels run and what is compiled. So each
operator gets a kernel under a dispatch key that torch itself leaves unused.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from .package import binding

# Above autograd, so that an operator is seen once and not again in its parts.
_KEY = "DeferredInit"
_KEYS = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(_KEY))
# A view in name, but it is how tolist() and numpy() pass the dispatcher.
_READS_ALL_THE_SAME = "aten::resolve_conj"


def install() -> None:
    everything, aten = (torch._C._dispatch_library("IMPL", name, "") for name in ("_", "aten"))
    everything.fallback(_KEY, torch.library.fallthrough_kernel, False)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and _touches_data(name):
            aten.impl(name, _KEY, _kernel(name), False)
    for library in (everything, aten):  # never freed, as threads may run operators to the last
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    binding.kernels.after_native_call.append(_settle_if_unseen)
    _enable()
    threading.setprofile(_enable_in_new_thread)
    pickle = torch.Tensor.__reduce_ex__

    def reduce_ex(self: torch.Tensor, protocol: int) -> Any:
        binding.settle([self])
        return pickle(self, protocol)

    torch.Tensor.__reduce_ex__ = reduce_ex


def _settle_if_unseen(outputs: list[torch.Tensor]) -> None:
    """No use is seen within an operator, as when DTensor redistributes an operand."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_KEYS.highestPriorityTypeId()):
        binding.settle(outputs)


def _enable() -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_KEYS.highestPriorityTypeId(), True)


def _enable_in_new_thread(*_: object) -> None:
    sys.setprofile(None)
    _enable()


def _touches_data(name: str) -> bool:
    base, _, overload = name.partition(".")
    if base.endswith("_like") or base.startswith("aten::new_"):
        return False
    arguments = torch._C._get_schema(base, overload).arguments
    is_view = any(each.alias_info and not each.alias_info.is_write for each in arguments)
    takes_tensors = any("Tensor" in str(each.type) for each in arguments)
    return name == _READS_ALL_THE_SAME or (takes_tensors and not is_view)


@functools.cache
def _operator(name: str) -> Any:
    base, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")._op


def _kernel(name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        binding.settle((*args, *kwargs.values()))
        with torch._C._ExcludeDispatchKeyGuard(_KEYS), torch._C.DisableTorchFunction():
            return _operator(name)(*args, **kwargs)

    return kernel
