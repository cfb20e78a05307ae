"""Adapters for vLLM's modules. Each raises if the installed release does not fit."""

from __future__ import annotations

import inspect
from functools import partial
from types import ModuleType
from typing import Any

from ..session import SERVERS, contained
from ..training.patching import observe, when_imported
from . import serving_groups
from .calls import Call
from .serving_calls import (
    CPU_SHM,
    all_gather,
    all_gather_into,
    all_reduce,
    follow,
    note_calls,
    only_if,
    present,
    reduce_scatter,
    stop_following,
)

# These send the experts' traffic through the group's own communicator.
_RECORDED_MANAGERS = ("AgRsAll2AllManager", "NaiveAll2AllManager")
# The base class of a compiled model, in newer and in older releases.
_COMPILERS = ("TorchCompileWithNoGuardsWrapper", "TorchCompileWrapperWithCustomDispatcher")


def follow_pynccl(module: ModuleType) -> None:
    serving_groups.follow_pynccl(module, "vLLM's PyNCCL")


def follow_custom_all_reduce(module: ModuleType) -> None:
    """`custom_all_reduce` is passed over, since it sends nothing while a graph is warmed up."""
    owner = module.CustomAllreduce
    newer = present(
        owner,
        custom_all_gather=only_if("should_custom_all_gather", all_gather),
        custom_reduce_scatter=only_if("should_custom_reduce_scatter", reduce_scatter),
    )
    follow(owner, "custom-all-reduce", all_reduce=all_reduce, **newer)


def follow_quick_reduce(module: ModuleType) -> None:
    follow(module.QuickAllReduce, "quick-reduce", quick_all_reduce=all_reduce)


def follow_symmetric_memory(module: ModuleType) -> None:
    reduce = only_if("should_use_symm_mem", all_reduce)
    follow(module.SymmMemCommunicator, "symmetric-memory", all_reduce=reduce)


def follow_flashinfer(module: ModuleType) -> None:
    follow(module.FlashInferAllReduce, "flashinfer", all_reduce=all_reduce)


def follow_aiter(module: ModuleType) -> None:
    reduce = only_if("should_custom_ar", all_reduce)
    follow(module.AiterCustomAllreduce, "aiter", custom_all_reduce=reduce)


def follow_cpu(module: ModuleType) -> None:
    """A receiver learns its tensors from the message, so only the order of messages is recorded."""
    owner = module._CPUSHMDistributed
    messages = present(
        owner,
        send_tensor_dict=lambda _, tensors, peer: Call("send", peer=peer),
        recv_tensor_dict=lambda _, peer: Call("recv", peer=peer),
    )
    follow(
        owner,
        CPU_SHM,
        all_reduce=all_reduce,
        all_gather_into_tensor=all_gather_into,
        gather=_gather,
        **messages,
    )
    when_imported("vllm.compilation.wrapper", partial(_follow_compiling, owner))


@contained(SERVERS)
def _follow_compiling(owner: type, module: ModuleType) -> None:
    """Only on a CPU does torch.compile trace a communicator, as the others are behind operators.

    vLLM saves the compiled model with the names of the modules that were traced. With ours among
    them, a later run without the recorder could not load it.
    """

    @contained(SERVERS)
    def before_compiling(*args: Any, **kwargs: Any) -> None:
        stop_following(owner, CPU_SHM, "all_reduce", "all_gather_into_tensor", "gather")

    for name in _COMPILERS:
        if hasattr(module, name):
            observe(getattr(module, name), "__init__", before_compiling)


def follow_experts(module: ModuleType) -> None:
    """A manager is made only for a model with experts, which then uses it in every step."""
    for name, manager in list(vars(module).items()):
        is_manager = inspect.isclass(manager) and issubclass(manager, module.All2AllManagerBase)
        if is_manager and name not in _RECORDED_MANAGERS and not name.endswith("Base"):
            note_calls(manager, "__init__", f"vLLM's {name}")


def _gather(shared: Any, tensor: Any, outputs: Any, root: int, *rest: Any) -> Call:
    return Call("gather", [tensor], outputs or (), peer=shared.communicator.ranks.index(root))
