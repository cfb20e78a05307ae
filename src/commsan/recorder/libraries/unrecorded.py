"""Sees the job begin to use a library whose calls are not recorded, and tells `sampling/unseen`."""

from __future__ import annotations

from functools import cache, partial
from types import ModuleType
from typing import Any

from torch._C import _distributed_c10d

from ..sampling import unseen
from ..session import THREADS, contained
from ..training.patching import observe, when_imported
from ..writer import stacks

_SYMMETRIC_MEMORY = "torch's symmetric memory"
# By module: the traffic, and how the names of the classes end whose instances carry it.
_CARRIERS = {
    "deep_ep": ("DeepEP", "Buffer"),
    **{f"nixl{build}._api": ("NIXL", "nixl_agent") for build in ("", "_cu12", "_cu13")},
}
# These hand their symmetric memory only to calls that are recorded.
_RECORDED_USERS = (
    "torch/distributed/fsdp/_fully_shard/_fsdp_collectives.py",
    "vllm/distributed/device_communicators/custom_all_reduce.py",
    "vllm/distributed/device_communicators/symm_mem.py",
    "sglang/srt/distributed/device_communicators/torch_symm_mem.py",
)


@cache
@contained(THREADS)
def install() -> None:
    """Call it at the first world. As torch is imported, a library that imports it is unfinished."""
    for name, (traffic, ending) in _CARRIERS.items():
        when_imported(name, partial(_watch_classes, traffic, ending))
    memory = getattr(_distributed_c10d, "_SymmetricMemory", None)
    # torch's own kernels make their rendezvous in C++, so for them only the allocation shows.
    for name in ("rendezvous", "empty_strided_p2p"):
        if hasattr(memory, name):
            observe(memory, name, after=_after_symmetric_memory)
            setattr(memory, name, staticmethod(getattr(memory, name)))


@contained(THREADS)
def _watch_classes(traffic: str, ending: str, module: ModuleType) -> None:
    named = [value for name, value in vars(module).items() if name.endswith(ending)]
    classes = [each for each in named if isinstance(each, type)]
    try:
        for each in classes:
            observe(each, "__init__", after=partial(_after_making, traffic))
    except TypeError:  # it is written in C
        classes = []
    if not classes:
        unseen.note(traffic, is_only_loaded=True)


@contained(THREADS)
def _after_making(traffic: str, /, *args: Any, **kwargs: Any) -> None:
    unseen.note(traffic)


@contained(THREADS)
def _after_symmetric_memory(result: object, /, *args: Any, **kwargs: Any) -> None:
    if result is None or _SYMMETRIC_MEMORY in unseen.noted:
        return
    if not any(line.file.endswith(_RECORDED_USERS) for line in stacks.here().lines):
        unseen.note(_SYMMETRIC_MEMORY)
