"""Which parameters must be equal on which ranks, under each kind of parallelism."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...model import copy_kinds as kinds
from ..subjects.models import plain_name
from . import names

Named = list[tuple[str, Any]]

# These leave every rank with the same gradients. Any other hook may mean not to.
_EXACT_HOOKS = ("allreduce_hook", "_compress_hook", "powerSGD_hook")
_MEGATRON_STATES = ("megatron.core.parallel_state", "megatron.mpu")


class Copies(NamedTuple):
    """Parameters of which every member of a process group holds the same values."""

    kind: str
    group: Any
    parameters: Named


def local_values(tensor: Any) -> Any:
    """Return a DTensor's or a flat parameter's own shard, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", getattr(tensor, "_local_shard", tensor))


def of_ddp(ddp: Any, trained: Named) -> Iterator[Copies]:
    ignored = getattr(ddp, "parameters_to_ignore", ())
    aliases = ddp.module.named_parameters(remove_duplicate=False) if ignored else ()
    left_out = {id(each) for name, each in aliases if name in ignored or f".{name}" in ignored}
    # DDP's own mixed precision swaps the values for copies that it casts on another stream.
    if getattr(ddp, "mixed_precision", None) is not None:
        return
    kept = [(name, each) for name, each in trained if id(each) not in left_out]
    hooks = [hook for hook, _ in getattr(ddp, "_comm_hooks", ())]
    kind = kinds.DDP if all(map(_is_exact, hooks)) else kinds.HOOKED_DDP
    known = set(map(id, getattr(ddp, "_module_parameters", [each for _, each in kept])))
    yield Copies(kind, ddp.process_group, [pair for pair in kept if id(pair[1]) in known])
    late = [pair for pair in kept if id(pair[1]) not in known]
    yield Copies(kinds.ADDED if kind == kinds.DDP else kind, ddp.process_group, late)


def _is_exact(hook: Any) -> bool:
    is_torchs = str(getattr(hook, "__module__", "")).startswith("torch.")
    return is_torchs and getattr(hook, "__qualname__", "").endswith(_EXACT_HOOKS)


def of_fsdp1(root: Any) -> Iterator[Copies]:
    for name, unit in root.named_modules():
        flat = getattr(getattr(unit, "__dict__", {}).get("_handle"), "flat_param", None)
        if flat is not None and hasattr(flat, "_local_shard") and flat.requires_grad:
            is_whole = unit.sharding_strategy.name == "NO_SHARD"
            group = unit.process_group if is_whole else getattr(unit, "_inter_node_pg", None)
            path = plain_name(name) or "the root"
            if getattr(unit, "_comm_hook", None) is None:
                yield Copies(kinds.REPLICATED, group, [(f"the flat parameter of {path}", flat)])


def of_dtensors(optimizer: Any) -> Iterator[Copies]:
    """A DTensor has copies along each dimension of its mesh in which it is replicated."""
    by_dimension: dict[tuple[Any, int], list[Any]] = defaultdict(list)
    for each in names.parameters_of(optimizer):
        for dimension, placement in enumerate(getattr(each, "placements", ())):
            if placement.is_replicate() and each.requires_grad:
                by_dimension[each.device_mesh, dimension].append(each)
    for (mesh, dimension), found in by_dimension.items():
        if mesh.size(dimension) > 1 and mesh.get_coordinate() is not None:
            yield Copies(kinds.REPLICATED, mesh.get_group(dimension), names.named(optimizer, found))


def of_megatron(ddp: Any, trained: Named) -> Iterator[Copies]:
    config = getattr(ddp, "ddp_config", None)
    if getattr(config, "reuse_grad_buf_for_mxfp8_param_ag", False):
        return
    if getattr(config, "overlap_param_gather", False):
        buckets = getattr(ddp, "param_to_bucket_group", {})
        trained = [(name, each) for name, each in trained if _is_gathered(buckets.get(each))]
    for buffer in (*getattr(ddp, "buffers", ()), *getattr(ddp, "expert_parallel_buffers", ())):
        held = set(map(id, getattr(buffer, "params", ())))
        group = getattr(buffer, "data_parallel_group", None)
        yield Copies(kinds.DATA_PARALLEL, group, [pair for pair in trained if id(pair[1]) in held])
    yield from of_tensor_parallel(getattr(ddp, "tp_group", None) or megatron_group(), trained)


def _is_gathered(bucket: Any) -> bool:
    is_started = getattr(bucket, "param_gather_dispatched", False)
    return is_started and getattr(bucket, "param_gather_handle", None) is None


def of_deepspeed(engine: Any, trained: Named) -> Iterator[Copies]:
    """ZeRO 3 keeps no copies, and some optimizers let the ranks step apart for a while."""
    optimizer = type(getattr(engine, "basic_optimizer", None)).__name__
    if optimizer.startswith(("Onebit", "ZeroOne", "ZenFlow")) or getattr(engine, "zenflow", False):
        return
    whole = [
        pair
        for pair in trained
        if not any(hasattr(pair[1], n) for n in ("ds_id", "ds_optim_param"))
    ]
    dense = getattr(engine, "seq_data_parallel_group", None)
    experts = getattr(engine, "expert_data_parallel_group", None) or {}
    for name, each in whole:
        group = experts.get(getattr(each, "group_name", None)) if _is_expert(each) else dense
        yield Copies(kinds.DATA_PARALLEL, group, [(name, each)])
    if hasattr(getattr(engine, "mpu", None), "get_tensor_model_parallel_group"):
        yield from of_tensor_parallel(_tensor_parallel_group(engine.mpu), whole)


def of_tensor_parallel(group: Any, trained: Named) -> Iterator[Copies]:
    """Megatron marks the parameters that it splits, and takes all others to be duplicates."""
    if not any(is_split(each) for _, each in trained):
        return
    for name, each in trained:
        if not (is_split(each) or _is_expert(each) or "experts." in name):
            # Some releases leave a split matrix unmarked unless they also initialise it.
            kind = kinds.TENSOR_PARALLEL if each.dim() < 2 else kinds.UNMARKED
            yield Copies(kind, group, [(name, each)])


def is_split(parameter: Any) -> bool:
    return any(getattr(parameter, n, False) for n in ("tensor_model_parallel", "model_parallel"))


def _is_expert(parameter: Any) -> bool:
    return not getattr(parameter, "allreduce", True)


def megatron_group() -> Any:
    states = (sys.modules.get(name) for name in _MEGATRON_STATES)
    return next(filter(None, map(_tensor_parallel_group, states)), None)


def _tensor_parallel_group(state: Any) -> Any:
    try:
        return state.get_tensor_model_parallel_group()
    except (AssertionError, AttributeError):  # it has not been initialised
        return None
