"""Hashes the arguments of a model's forward pass, once a backward pass shows it to be training."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from ..async_ops.buffers import has_memory
from ..fingerprints.measure import Measurement
from ..session import COMPARING, contained
from ..training import hooks
from ..writer import stacks
from . import events
from .copies import local_values
from .schedule import is_due

_TENSORS, _LEAVES, _DEPTH = 64, 1 << 16, 6
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)
_UNSHARDED = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)


class _Batch(NamedTuple):
    groups: list[str]
    stacks: dict[str, stacks.Stack]
    fields: dict[str, Any]


class _Watch:
    def __init__(self) -> None:
        self.count = 0  # of the backward passes that have followed its forward passes
        self.has_run = False
        self.batch: _Batch | None = None
        self.keys: dict[str, str] = {}  # by group


class _State:
    def __init__(self) -> None:
        self.watches = WeakIdKeyDictionary()
        self.models: dict[str, int] = {}  # how many each group has trained
        self.loader: tuple[str, stacks.Stack] | None = None


_state = _State()


def install() -> None:
    hooks.on_new_world.append(_state.__init__)  # type: ignore[misc]
    hooks.on_batch.append(_on_batch)
    hooks.before_forward.append(_before_forward)
    hooks.before_backward.append(commit)


@contained(COMPARING)
def _on_batch(iterator: Any, batch: Any) -> None:
    sampler = getattr(iterator, "_index_sampler", None)
    sampler = getattr(sampler, "sampler", sampler)
    kind = ""
    if isinstance(getattr(iterator, "_dataset", None), data.IterableDataset):
        kind = "iterable"
    elif isinstance(sampler, data.DistributedSampler):
        kind = "distributed"
    elif type(sampler) in _UNSHARDED:
        kind = "unsharded"
    if torch.is_grad_enabled():
        _state.loader = kind, stacks.here()


@contained(COMPARING)
def _before_forward(model: Any, args: Any, kwargs: Any) -> None:
    _note(model, _groups_of_wrapper, args, kwargs)


@contained(COMPARING)
def before_megatron_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    inner = ddp.module
    while not hasattr(inner, "pre_process") and hasattr(inner, "module"):
        inner = inner.module
    if getattr(inner, "pre_process", True):  # a later stage gets its input in another way
        _note(ddp, _groups_of_megatron, args, kwargs)


@contained(COMPARING)
def before_deepspeed_forward(engine: Any, /, *args: Any, **kwargs: Any) -> None:
    _note(engine, lambda _: [getattr(engine, "data_parallel_group", None)], args, kwargs)


def _groups_of_wrapper(model: Any) -> list[Any]:
    if hasattr(model, "process_group") and not hasattr(model, "_get_fsdp_state"):
        return [model.process_group, getattr(model, "_inter_node_pg", None)]
    for module in model.modules():
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        known = getattr(state, "__dict__", {})
        for unit in known.get("_fsdp_param_groups") or filter(
            None, [known.get("_fsdp_param_group")]
        ):
            mesh = getattr(unit, "mesh_info", None)
            return [getattr(mesh, f"{n}_process_group", None) for n in ("shard", "replicate")]
    return []


def _groups_of_megatron(ddp: Any) -> list[Any]:
    """Older releases know only the group that includes the context-parallel ranks."""
    older = [getattr(each, "data_parallel_group", None) for each in getattr(ddp, "buffers", ())]
    return [ddp.dp_group] if hasattr(ddp, "dp_group") else older[:1]


def _note(model: Any, groups_of: Callable[[Any], list[Any]], args: Any, kwargs: Any) -> None:
    inner = model._modules.get("module", model)
    if not (torch.is_grad_enabled() and inner.training):
        return
    watch = _state.watches.get(model)
    if watch is None:
        watch = _state.watches[model] = _Watch()
    watch.has_run, watch.batch = True, None
    if not is_due(watch.count + 1) or events.is_capturing():
        return
    groups = [info.key for info in map(events.comparable, groups_of(model)) if info]
    if groups and (fields := _hashed((args, kwargs))):
        places = {"stack": stacks.here()}
        if _state.loader:
            fields["loader"], places["loader_stack"] = _state.loader
        watch.batch = _Batch(groups, places, fields)


@contained(COMPARING)
def commit(*_: Any, **__: Any) -> None:
    for watch in list(_state.watches.values()):
        watch.count += watch.has_run
        batch, watch.batch, watch.has_run = watch.batch, None, False
        if batch is None:
            continue
        for group in batch.groups:
            if group not in watch.keys:
                _state.models[group] = _state.models.get(group, 0) + 1
                watch.keys[group] = f"{group} {_state.models[group]}"
            fields = {"key": watch.keys[group], "group": group, "number": watch.count}
            events.put("inputs", batch.stacks, **fields, **batch.fields)


def _hashed(arguments: Any) -> dict[str, Any] | None:
    """Return None if any part cannot be read, since that may be the one that differs."""
    bulk: list[Any] = []
    small: list[Any] = []
    plain = 0
    for count, leaf in enumerate(_leaves(arguments, _DEPTH)):
        if type(leaf) in _PLAIN:
            plain = zlib.crc32(repr(leaf).encode(), plain)
        elif has_memory(leaf) and not leaf.is_meta:
            (bulk if leaf.numel() > 1 else small).append(leaf)
        else:
            return None
        if count >= _LEAVES or len(bulk) + len(small) > _TENSORS:
            return None
    # A step's number or a temperature changes alike on all ranks, and makes no batch new.
    return {"bulk": Measurement(bulk), "rest": Measurement(small), "plain": plain} if bulk else None


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if depth and isinstance(value, Mapping):
        parts = list(value.values())
    elif depth and isinstance(value, (list, tuple)):
        parts = list(value)
    elif depth and dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
        parts = list(vars(value).values())
    else:
        yield local_values(value) if isinstance(value, torch.Tensor) else value
        return
    for part in parts:
        yield from _leaves(part, depth - 1)
