"""Torch's collectives of pickles, in a dry run.

They are always really sent. In a group such as "cpu:gloo,cuda:nccl" they go over Gloo, in an order
of their own, which asynchronous checkpoints rely on. So does a barrier that names no device.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ...callers import is_called_by_job
from ...errors import NotSimulated
from ...tensors import marks
from . import frames, streams
from .groups import backend_of
from .host import host

_COLLECTIVES = (
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list"),
)
_BARRIERS = ("barrier", "monitored_barrier")
# What the job's code gets from these for a group that has only NCCL.
_DEVICES: dict[str, Callable[[], object]] = {
    "_get_object_coll_device": lambda: "cuda",
    "_get_pg_default_device": lambda: torch.device("cuda"),
    "_device_capability": lambda: ["cuda"],
}


def install() -> None:
    for name in (*_COLLECTIVES, *_BARRIERS):
        frames.replace_function(name, _sending_objects)
    frames.replace_function("_tensor_to_object", _unpickling)
    for name, answer in _DEVICES.items():
        frames.replace_function(name, functools.partial(_telling_the_job, answer))
    device_types = _telling_the_job(
        lambda: [torch.device("cuda")], dist.ProcessGroup._device_types.fget
    )
    dist.ProcessGroup._device_types = property(device_types)


def _sending_objects(original: Any) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def collective(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        group = given.get("group") or dist.group.WORLD
        backend = backend_of(group)
        if backend and backend.host_group and not _names_gpu(original.__name__, given, group):
            given["group"] = backend.host_group
        outer = host.thread.sends_objects
        host.thread.sends_objects = original.__name__ in _COLLECTIVES
        try:
            return original(*bound.args, **bound.kwargs)
        finally:
            host.thread.sends_objects = outer

    return collective


def _names_gpu(name: str, given: dict[str, Any], group: dist.ProcessGroup) -> bool:
    if name == "barrier":
        return bool(given.get("device_ids") or group.bound_device_id)
    return str(given.get("device") or "cpu") != "cpu"


def _unpickling(original: Any) -> Callable[..., Any]:
    def to_object(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        streams.settle([tensor])
        try:
            return original(tensor, *args, **kwargs)
        except Exception as error:
            if marks.is_made_up(tensor):
                raise NotSimulated("a collective of objects that are this large") from error
            raise

    return to_object


def _telling_the_job(answer: Callable[[], object], original: Any) -> Callable[..., Any]:
    def ask(group: dist.ProcessGroup | None = None) -> Any:
        if is_called_by_job():
            backend = backend_of(group or dist.group.WORLD)
            if backend and not backend.takes_host_tensors:
                return answer()
        return original(group)

    return ask
