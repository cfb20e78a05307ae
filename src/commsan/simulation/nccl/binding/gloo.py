"""Real Gloo in a dry run, where ranks are many and slow, and large tensors must cost nothing."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from ...redirects.replacing import converting, wrap
from ...tensors import marks
from . import frames
from .host import host
from .requests import flat

_ALLOWANCE = timedelta(minutes=1)  # for each rank that shares a core
_MOST_CONNECTED_AT_ONCE = 16
# Where one argument holds a piece for each rank: whether the outputs do, and whether the inputs do.
_WHOLES = {
    **dict.fromkeys(("_allgather_base_", "allgather_into_tensor_coalesced_"), (True, False)),
    **dict.fromkeys(("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"), (False, True)),
    "gather_into_tensor_": (True, False),
    "alltoall_base_": (True, True),
}


def install() -> None:
    """Come before the simulated groups, whose own timeouts do not run in real time."""
    frames.replace_function("rendezvous", _patient_rendezvous)
    meeting = sys.modules["torch.distributed.rendezvous"]
    wrap(meeting, "_create_c10d_store", converting({"hostname": _on_this_machine}))
    frames.replace_method(Work, "wait", _with_allowance)
    frames.replace_method(dist.ProcessGroupGloo, "_set_default_timeout", _with_allowance)
    frames.replace_method(ProcessGroup, "set_timeout", _with_allowance)
    frames.replace_method(ProcessGroup, "monitored_barrier", _with_allowance)


def unwrapped(backend: Any) -> Any:
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it


def is_gloo(backend: Any) -> bool:
    return isinstance(unwrapped(backend), dist.ProcessGroupGloo)


def allowing_for_load(timeout: timedelta, ranks: int = 1) -> timedelta:
    """Lengthen a timeout that runs in real time. Torch takes zero for none."""
    ranks = max(ranks, dist.get_world_size() if dist.is_initialized() else 1)
    ranks = max(ranks, int(os.environ.get("WORLD_SIZE") or 1))
    return timeout and timeout + _ALLOWANCE * max(ranks // len(os.sched_getaffinity(0)), 1)


def _with_allowance(original: Any) -> Callable[..., Any]:
    def method(self: Any, timeout: timedelta | None = None, *args: Any, **kwargs: Any) -> Any:
        if timeout is None:
            return original(self, *args, **kwargs)
        return original(self, allowing_for_load(timeout), *args, **kwargs)

    return method


def _patient_rendezvous(original: Any) -> Callable[..., Any]:
    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
        if kwargs.get("timeout"):
            kwargs["timeout"] = allowing_for_load(kwargs["timeout"], world_size)
        return original(url, rank, world_size, **kwargs)

    return rendezvous


def _on_this_machine(master: str) -> str:
    """A job may name the cluster's master itself, and would then try to reach it for minutes."""
    return master if master in ("localhost", "::1") or master.startswith("127.") else "127.0.0.1"


@contextlib.contextmanager
def connecting(size: int) -> Iterator[None]:
    """Keep a new group on loopback, and let a large one connect only the pairs that it uses."""
    variables = {"GLOO_SOCKET_IFNAME": "lo"}
    if size > _MOST_CONNECTED_AT_ONCE:
        variables["TORCH_GLOO_LAZY_INIT"] = "1"
    jobs = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(jobs)


def call(
    name: str, named: dict[str, Any], group: ProcessGroup, run: Callable[..., Any]
) -> tuple[Any, bool]:
    """Run an operator, and tell whether its tensors were replaced by ones of one element."""
    if named.get("timeout", 0) > 0:
        longer = allowing_for_load(timedelta(milliseconds=named["timeout"]))
        named["timeout"] = longer // timedelta(milliseconds=1)
    args = list(named.values())
    inputs_at = list(named).index("process_group") - 1
    outputs, inputs = flat(args[0]), flat(args[inputs_at])
    if name == "barrier" or not all(map(marks.has_memory, (*outputs, *inputs))):
        return run(*args), False
    counts = [group.size() if is_whole else 1 for is_whole in _WHOLES.get(name, (False, False))]
    is_replaced = _may_replace(name, named) and any(
        _is_large_piece(tensor, count)
        for side, count in zip((outputs, inputs), counts, strict=True)
        for tensor in side
    )
    is_root = named.get("root_rank") == group.rank()
    reads = not name.startswith("recv") and (name != "broadcast_" or is_root)
    writes = name != "send" and not (name == "broadcast_" and is_root)
    is_made_up = reads and any(map(marks.is_made_up, inputs))
    for output in outputs if writes else ():
        if is_replaced or is_made_up or host.is_large(output):
            marks.mark_made_up(marks.storage_of(output))
        if is_replaced and not host.is_large(output) and inputs_at:
            output.detach().zero_()
    if is_replaced:
        args[0] = _small(args[0], counts[0])
        args[inputs_at] = _small(args[inputs_at], counts[1]) if inputs_at else args[0]
    return run(*args), is_replaced


def _may_replace(name: str, named: dict[str, Any]) -> bool:
    """Every member must come to the same choice.

    A receive needs none, since it takes a shorter message. Of an uneven exchange, each member knows
    only its own part.
    """
    is_uneven = named.get("output_split_sizes") or named.get("input_split_sizes")
    return not (name.startswith("recv") or is_uneven)


def _is_large_piece(tensor: Tensor, count: int) -> bool:
    return host.is_large(tensor) and tensor.nbytes // count > marks.LIMITS[tensor.dtype]


def _small(value: Any, count: int) -> Any:
    if isinstance(value, list):
        return [_small(each, count) for each in value]
    return value.new_zeros(count)
