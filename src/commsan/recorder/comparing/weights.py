"""Decides when copies are hashed: as late as can be before an update.

By then any all-gather that overlapped the forward pass has ended, and whatever perturbed the
weights for one pass, as SAM does, has put them back.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ...model import copy_kinds
from ..session import COMPARING, contained
from ..training import hooks
from ..training.steps import progress
from . import checks, copies, events, names
from .checks import Checker
from .copies import Copies
from .schedule import is_due


class _Watch(Checker):
    """Counts a model's or an optimizer's steps, which is what the ranks' checks are paired by."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.optimizers = WeakIdKeyDictionary()  # those that hold its parameters

    def advance(self) -> bool:
        """Count one more, and tell whether it is to be checked."""
        self.count += 1
        self.latest = []
        return is_due(self.count) and not events.is_capturing()


class _Reductions(_Watch):
    """Counts a wrapper's reductions instead, which a rank that skips an update still makes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.ids = set(map(id, model.parameters()))
        self.strangers = WeakIdKeyDictionary()  # optimizers that hold none of them
        self.will_reduce: bool | None = None  # None unless a forward pass awaits its backward
        self.was_reduced = True
        self.has_accumulated = self.is_local = self.is_pending = False
        self.updates = self.updated_at = self.calls = 0
        self.join: object = None
        self.is_retired = False


class _State:
    def __init__(self) -> None:
        self.wrappers = WeakIdKeyDictionary()  # DDP and FSDP 1
        self.engines = WeakIdKeyDictionary()  # Megatron and DeepSpeed
        self.optimizers = WeakIdKeyDictionary()
        self.scaler: weakref.ref[Any] | None = None
        self.is_in_backward = False


_state = _State()


def install() -> None:
    hooks.on_new_world += [_state.__init__, checks.forget]  # type: ignore[misc]
    hooks.before_forward.append(_before_forward)
    hooks.before_backward.append(_before_backward)
    hooks.after_backward.append(_after_backward)
    hooks.before_scaler_step.append(_before_scaler_step)
    hooks.before_optimizer_step.append(_before_optimizer_step)
    hooks.after_optimizer_step.append(_after_optimizer_step)


@contained(COMPARING)
def _before_forward(model: Any, args: Any, kwargs: Any) -> None:
    _state.is_in_backward = False  # the last one may have raised
    is_ddp = isinstance(model, DistributedDataParallel)
    if not (torch.is_grad_enabled() and (is_ddp or "_handle" in vars(model))):
        return
    watch = _state.wrappers.get(model)
    if watch is None:
        watch = _state.wrappers[model] = _Reductions(model)
    if watch.is_pending:
        _check_wrapper(model, watch, stepped=False)
    watch.will_reduce = bool(
        model.require_backward_grad_sync if is_ddp else getattr(model, "_sync_gradients", True)
    )
    # A rank that has joined misses updates, and gets the weights but not the optimizer's state.
    join = getattr(model, "_join_config", None)
    if getattr(join, "enable", False) and not getattr(join, "throw_on_early_termination", False):
        watch.is_retired |= watch.join is not None and watch.join is not join
        watch.join = join


@contained(COMPARING)
def _before_backward(roots: Any) -> None:
    _state.is_in_backward = True
    for model, watch in list(_state.wrappers.items()):
        if watch.will_reduce is None:
            continue
        watch.was_reduced, watch.will_reduce = watch.will_reduce, None
        watch.has_accumulated |= not watch.was_reduced
        if watch.was_reduced:
            watch.is_pending = watch.advance() and not watch.is_retired
            if watch.is_pending and (info := events.comparable(model.process_group)):
                watch.calls = checks.calls_in(info, getattr(model, "device_type", ""))
                watch.strangers.clear()


@contained(COMPARING)
def _after_backward() -> None:
    _state.is_in_backward = False


@contained(COMPARING)
def _before_scaler_step(scaler: Any, optimizer: Any) -> None:
    _state.scaler = weakref.ref(scaler)


@contained(COMPARING)
def _before_optimizer_step(optimizer: Any) -> None:
    if _state.is_in_backward:
        return  # it steps each parameter as its gradient arrives
    for model, watch in list(_state.wrappers.items()):
        if _holds(optimizer, watch) and watch.is_pending:
            # With a closure, as in Lightning, the reduction was within the step before this one.
            _check_wrapper(model, watch, optimizer, stepped=watch.updated_at != watch.count)
    own = _state.optimizers.get(optimizer)
    if own is None:
        own = _state.optimizers[optimizer] = _Watch()
    if own.advance():
        own.check(_not_yet_checked(_copies_in(optimizer)), own.count, stepped=True)
    if not events.is_capturing():
        for watch in (*_state.wrappers.values(), *_state.engines.values(), *_with_checks()):
            for checked in watch.latest:
                checks.record_update(checked, optimizer, _loss_scale())


@contained(COMPARING)
def _after_optimizer_step(optimizer: Any) -> None:
    for watch in () if _state.is_in_backward else list(_state.wrappers.values()):
        if _holds(optimizer, watch):
            _note_update(optimizer, watch)
            watch.updates += watch.updated_at != watch.count
            watch.updated_at = watch.count


def _with_checks() -> list[_Watch]:
    """Return the watches of the optimizers that were checked in this step."""
    found = [watch for watch in _state.optimizers.values() if watch.latest]
    return [watch for watch in found if watch.latest[0].step == progress.step]


def _not_yet_checked(found: Iterator[Copies]) -> Iterator[Copies]:
    """An optimizer may only hold others, which then step the same parameters."""
    known = {each for watch in _with_checks() for done in watch.latest for each in done.places}
    for kind, group, parameters in found:
        yield Copies(kind, group, [pair for pair in parameters if id(pair[1]) not in known])


def _copies_in(optimizer: Any) -> Iterator[Copies]:
    yield from copies.of_dtensors(optimizer)
    if not _state.engines and (group := copies.megatron_group()):
        held = [each for each in names.parameters_of(optimizer) if not hasattr(each, "placements")]
        if any(map(copies.is_split, held)):
            yield from copies.of_tensor_parallel(group, names.named(optimizer, held))


def _holds(optimizer: Any, watch: _Reductions) -> bool:
    if optimizer not in watch.optimizers and optimizer not in watch.strangers:
        if watch.ids.isdisjoint(map(id, names.parameters_of(optimizer))):
            watch.strangers[optimizer] = None
        else:
            watch.optimizers[optimizer] = None
    return optimizer in watch.optimizers


def _note_update(optimizer: Any, watch: _Reductions) -> None:
    """A step on gradients that DDP has not reduced is local SGD, if every rank takes it."""
    last, now = watch.optimizers[optimizer], (watch.count, progress.backward_passes)
    watch.optimizers[optimizer] = now
    has_bypassed = last is not None and last[0] == now[0] and last[1] != now[1]
    if not watch.is_local and (has_bypassed or not watch.was_reduced):
        held = names.parameters_of(optimizer)
        watch.is_local = any(id(each) in watch.ids and each.grad is not None for each in held)


def _check_wrapper(model: Any, watch: _Reductions, optimizer: Any = None, **facts: Any) -> None:
    watch.is_pending = False
    if events.is_capturing():
        return
    watch.ids = set(map(id, model.parameters()))
    if isinstance(model, DistributedDataParallel):
        found = list(copies.of_ddp(model, watch.trained(model.module)))
        if optimizer is not None and found and found[0].kind == copy_kinds.DDP:
            found.append(Copies(copy_kinds.OUTSIDE, model.process_group, _outside(optimizer)))
    else:
        found = list(copies.of_fsdp1(model))
    # Where no optimizer is seen, there is no telling accumulation from local steps.
    is_local = watch.is_local or (watch.has_accumulated and not watch.optimizers)
    facts = {"calls": watch.calls, "updates": watch.updates, "local": is_local, **facts}
    watch.check(found, watch.count + bool(facts.get("end")), **facts)


def _outside(optimizer: Any) -> copies.Named:
    wrapped = [watch.ids for watch in _state.wrappers.values()]
    found = [
        each
        for each in names.parameters_of(optimizer)
        if not any(id(each) in ids for ids in wrapped)
        if each.grad is not None and not (hasattr(each, "placements") or copies.is_split(each))
    ]
    return names.named(optimizer, found)


def _loss_scale() -> Any:
    return getattr(_state.scaler and _state.scaler(), "_scale", None)


def _check_engine(engine: Any, find: Any) -> None:
    watch = _state.engines.get(engine)
    if watch is None:
        watch = _state.engines[engine] = _Watch()
    if watch.advance():
        watch.check(find(engine, watch.trained(engine.module)), watch.count, stepped=True)


@contained(COMPARING)
def before_megatron_reduction(ddp: Any, /, *_: Any, **__: Any) -> None:
    _state.is_in_backward = False
    _check_engine(ddp, copies.of_megatron)


@contained(COMPARING)
def before_deepspeed_step(engine: Any, /, *_: Any, **__: Any) -> None:
    _check_engine(engine, copies.of_deepspeed)


def check_at_end() -> None:
    """Check what is still alive, so that the last steps are covered too."""
    for model, watch in list(_state.wrappers.items()):
        watch.latest = []
        if watch.count and watch.join is None:
            _check_wrapper(model, watch, end=True, calls=0)
        for checked in watch.latest:
            for optimizer in list(watch.optimizers.keys()):
                checks.record_update(checked, optimizer, _loss_scale(), is_due=False)
    for optimizer, watch in list(_state.optimizers.items()):
        watch.latest = []
        if watch.has_checked:
            watch.check(copies.of_dtensors(optimizer), watch.count + 1, end=True)
        for checked in watch.latest:
            checks.record_update(checked, optimizer, _loss_scale(), is_due=False)
    _state.__init__()  # type: ignore[misc]
