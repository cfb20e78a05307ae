"""Finds a shuffling DistributedSampler that gives two epochs of training the same order."""

from __future__ import annotations

import random
import weakref
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ..misuses import Flaw, record
from ..session import SAMPLERS, contained
from ..writer import stacks
from ..writer.stacks import Stack
from . import hooks
from .patching import observe

_TRAINED_BATCHES = 2  # fewer may be a peek, or a whole data set in one batch
_WRAPPERS = ("_index_sampler", "batch_sampler", "sampler")


class _Pass:
    """One pass of a loader over a sampler."""

    def __init__(self, settings: dict[str, object], loop: Stack) -> None:
        self.settings, self.loop = settings, loop
        self.trained = 0  # how many of its batches a backward pass has followed
        self.is_whole = False


class _Followed:
    """A sampler, with its present pass and the last earlier one that was trained on."""

    def __init__(self, sampler: Any, made_at: Stack | None) -> None:
        key = id(sampler)
        self.sampler = weakref.ref(sampler, lambda _, pop=_followed.pop: pop(key, None))  # type: ignore[misc]
        self.made_at = made_at
        self.now: _Pass | None = None
        self.earlier: _Pass | None = None


_followed: dict[int, _Followed] = {}  # by the id of the sampler
_by_iterator: weakref.WeakKeyDictionary[Any, _Followed | None] = weakref.WeakKeyDictionary()
_latest: _Followed | None = None  # whose batch the next backward pass trains on


@contained(SAMPLERS)
def install() -> None:
    observe(DistributedSampler, "__init__", after=_after_init)
    hooks.on_batch.append(_on_batch)
    hooks.on_loader_end.append(_on_loader_end)
    hooks.before_backward.append(_before_backward)


@contained(SAMPLERS)
def _after_init(result: None, sampler: Any, /, *_: Any, **__: Any) -> None:
    _followed[id(sampler)] = _Followed(sampler, stacks.here())


@contained(SAMPLERS)
def _on_batch(iterator: Any, batch: Any) -> None:
    global _latest
    if getattr(iterator, "_num_yielded", 0) == 1:
        _by_iterator[iterator] = _begin_pass(iterator)
    _latest = _by_iterator.get(iterator)


def _begin_pass(iterator: Any) -> _Followed | None:
    sampler = iterator
    for _ in range(4):
        if not isinstance(sampler, DistributedSampler):
            attributes = getattr(sampler, "__dict__", {})
            inner = (attributes.get(name) for name in _WRAPPERS)
            sampler = next((each for each in inner if each is not None), None)
    if not isinstance(sampler, DistributedSampler) or not _is_seeded_by_epoch(sampler):
        return None
    followed = _followed.get(id(sampler)) or _Followed(sampler, None)
    _followed[id(sampler)] = followed
    if followed.now and followed.now.trained >= _TRAINED_BATCHES:
        followed.earlier = followed.now
    followed.now = _Pass(_settings(sampler), stacks.here())
    return followed


def _is_seeded_by_epoch(sampler: Any) -> bool:
    """A subclass may have another source of randomness."""
    code = getattr(type(sampler).__iter__, "__code__", None)
    if code is None or {"epoch", "super", "__iter__"}.isdisjoint(code.co_names):
        return False
    draws = {"randperm", "multinomial", "permutation", "choice", "random"} & {*code.co_names}
    is_seeded = not draws or "epoch" in code.co_names
    has_state = any(
        isinstance(value, (torch.Generator, random.Random))
        or type(value).__module__.startswith("numpy.random")
        for value in vars(sampler).values()
    )
    return vars(sampler).get("shuffle") is True and is_seeded and not has_state


def _settings(sampler: Any) -> dict[str, object]:
    return {name: each for name, each in vars(sampler).items() if isinstance(each, (int, float))}


@contained(SAMPLERS)
def _on_loader_end(iterator: Any) -> None:
    global _latest
    followed, _latest = _by_iterator.get(iterator), None
    if followed and followed.now:
        followed.now.is_whole = True


@contained(SAMPLERS)
def _before_backward(roots: Any) -> None:
    global _latest
    followed, _latest = _latest, None
    if followed is None or followed.now is None:
        return
    now, earlier, sampler = followed.now, followed.earlier, followed.sampler()
    now.trained += 1
    if now.trained != _TRAINED_BATCHES or earlier is None or sampler is None:
        return
    # Part of a pass in another loop is a warm-up, or a search for a learning rate.
    was_an_epoch = earlier.is_whole or earlier.loop is now.loop
    epoch = now.settings.get("epoch")
    if (
        was_an_epoch
        and epoch is not None
        and earlier.settings == now.settings == _settings(sampler)
    ):
        flaw = Flaw("same_order", other=now.loop)
        record(flaw, followed.made_at or now.loop, name=type(sampler).__name__, epoch=epoch)
