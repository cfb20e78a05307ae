"""Adapters for SGLang's modules. Each raises if the installed release does not fit."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from ..training.patching import observe
from . import serving_groups, serving_workers
from .calls import Call
from .serving_calls import (
    CPU_SHM,
    Describe,
    all_gather,
    all_gather_into,
    all_reduce,
    follow,
    note_calls,
    only_if,
    present,
)

_GATHER = "SGLang's all-gather over symmetric memory"


def follow_coordinators(module: ModuleType) -> None:
    if getattr(module, "_is_cpu", False):
        _follow_cpu(module)
    serving_groups.follow_coordinators(module)
    observe(module.GroupCoordinator, "__init__", serving_workers.note_sglang_scheduler)


def _follow_cpu(module: ModuleType) -> None:
    """On a CPU, the coordinator calls the kernels itself, or else torch.distributed."""

    def is_shared(group: Any, dtype: Any) -> Any:
        return group.world_size > 1 and module.is_shm_available(
            dtype, group.world_size, group.local_size
        )

    def if_shared(describe: Describe) -> Describe:
        return lambda group, tensor, *rest: (
            describe(group, tensor, *rest) if is_shared(group, tensor.dtype) else None
        )

    def all_gather_whole(group: Any, tensor: Any, *rest: Any) -> Call | None:
        is_into_list = any(isinstance(each, list) for each in rest)  # which torch then does
        return None if is_into_list else all_gather(group, tensor)

    owner = module.GroupCoordinator
    newer = present(
        owner,
        _all_gather_into_tensor=if_shared(all_gather_into),
        _reduce_scatter_tensor=if_shared(_reduce_scatter_into),
    )
    follow(
        owner,
        CPU_SHM,
        lambda group: is_shared(group, torch.float32),
        all_reduce=if_shared(all_reduce),
        all_gather=if_shared(all_gather_whole),
        **newer,
    )


def follow_pynccl(module: ModuleType) -> None:
    serving_groups.follow_pynccl(module, "SGLang's PyNCCL")


def follow_custom(module: ModuleType) -> None:
    follow(module.CustomAllreduce, "custom-all-reduce", _all_reduce_impl=all_reduce)


def follow_custom_v2(module: ModuleType) -> None:
    owner = module.CustomAllReduceV2
    gathers = present(owner, all_gather_reg=all_gather, all_gather_unreg=all_gather)
    follow(owner, "custom-all-reduce", custom_all_reduce=all_reduce, **gathers)
    note_calls(owner, "fused_allreduce_rmsnorm", "SGLang's fused all-reduce", may_decline=True)


def follow_symmetric_memory(module: ModuleType) -> None:
    reduce = only_if("should_torch_symm_mem_allreduce", all_reduce)
    follow(module.TorchSymmMemCommunicator, "symmetric-memory", all_reduce=reduce)


def follow_mscclpp(module: ModuleType) -> None:
    """It is `disabled` except while a graph is captured."""
    owner = module.PyMscclppCommunicator
    gathers = present(owner, all_gather=all_gather_into)
    follow(owner, "mscclpp", lambda each: each.available, all_reduce=all_reduce, **gathers)


def follow_pcie(module: ModuleType) -> None:
    follow(module.PcieIpcCommunicator, "flashinfer", pcie_ipc_all_reduce=all_reduce)


def follow_multicast(module: ModuleType) -> None:
    note_calls(module.MulticastAllGather, "run", _GATHER)


def follow_multimem(module: ModuleType) -> None:
    note_calls(module, "all_gather_inner", _GATHER)


def follow_vocabulary(module: ModuleType) -> None:
    for name in ("_push", "_push_stacked", "_pull"):
        note_calls(module.NVLinkVocabGather, name, _GATHER)


def _reduce_scatter_into(_: Any, output: Any, tensor: Any) -> Call:
    return Call("reduce_scatter", [tensor], [output], reduce_op="sum")
