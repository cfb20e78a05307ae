"""Notices an optimizer that steps on gradients which DDP has not reduced. It reads no values."""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import Any

import torch

from ..groups import registry
from ..session import contained, session
from ..writer import stacks
from ..writer.stacks import Stack
from . import hooks
from .patching import observe

_PART = "whether DDP's gradients are reduced"
_numbers = itertools.count()


class _Model:
    """What has happened to one DDP model's gradients since its optimizer last stepped.

    Parameters are known by their ids, which DDP keeps valid. A weak reference to a tensor would
    make `torch.utils.swap_tensors` refuse it.
    """

    def __init__(self, ddp: Any, group: str) -> None:
        key = id(ddp)
        self.ddp = weakref.ref(ddp, lambda _, state=_state: state.forget(key))  # type: ignore[misc]
        self.number, self.group, self.wrapped = next(_numbers), group, stacks.here()
        hooked = [p for p in ddp._module_parameters if p.requires_grad]
        self.hooked = {id(parameter) for parameter in hooked}
        # DDP reduces all or nothing, so its first and its last parameter stand for the rest.
        places = [n for n, p in enumerate(ddp._module_parameters) if id(p) in self.hooked]
        self.sampled = places[:1] + places[-1:]
        self.versions: list[object] = []
        self.is_prepared = False  # a forward pass has told the reducer to expect gradients
        self.has_reduced = False  # since it was
        self.was_ever_reduced = False
        self.forward: Stack | None = None  # the last pass through DDP
        self.bypass: Stack | None = None  # the first one seen around it
        self.is_no_sync = False
        self.reason = ""  # why the gradients that the model now has are not reduced, if so
        self.backward: Stack | None = None

    def gradient_versions(self) -> list[object]:
        ddp: Any = self.ddp()
        versions: list[object] = []
        with torch._C.DisableTorchFunction():
            for place in self.sampled if ddp is not None else ():
                gradient = ddp._module_parameters[place].grad
                versions.append(None if gradient is None else (gradient._cdata, gradient._version))
        return versions


class _Stepped:
    """Whose parameters an optimizer holds. The next step nearly always has the same ones."""

    def __init__(self, ids: list[int]) -> None:
        self.ids, self.among = ids, _state.models
        self.models = [each for each in self.among.values() if not each.hooked.isdisjoint(ids)]
        self.strangers = set(ids).difference(*(each.hooked for each in self.models))


class _State:
    def __init__(self) -> None:
        # By the id of the DDP. It is replaced and never changed, so that a loop over it is safe
        # from the collector without the guard that makes a WeakKeyDictionary's loops slow.
        self.models: dict[int, _Model] = {}
        self.stepped: _Stepped | None = None
        self.position = 0  # the journal's, as the backward pass began
        self.harmless: set[int] = set()  # parameters with gradients that belong to no DDP model

    def forget(self, key: int) -> None:
        self.models = {each: model for each, model in self.models.items() if each != key}


_state = _State()
_bypassed: dict[int, _Model] = {}  # by the ids of its modules, while their caller is looked for
_undo_search: list[Any] = []


def install() -> None:
    hooks.on_new_world.append(_state.__init__)  # type: ignore[misc]
    hooks.on_ddp_created.append(_on_created)
    hooks.before_forward.append(_before_forward)
    hooks.before_backward.append(_before_backward)
    hooks.after_backward.append(_after_backward)
    hooks.after_grad.append(_after_grad)
    # Lightning runs the last pass in the step's closure. This must precede the step's end.
    hooks.after_optimizer_step.insert(0, _after_step)


@contained(_PART)
def _on_created(ddp: Any) -> None:
    # These reduce from compiled code, or outside the reducer.
    is_unusual = getattr(ddp, "_use_python_reducer", False) or ddp._delay_all_reduce_params
    if session.journal and ddp.process_group.size() > 1 and not is_unusual:
        info = registry.info_of(ddp.process_group, session.journal)
        if info.key:
            model = _Model(ddp, info.key)
            _state.models = _state.models | {id(ddp): model}


@contained(_PART)
def _before_forward(ddp: Any, args: Any, kwargs: Any) -> None:
    model = _state.models.get(id(ddp)) if _state.models and torch.is_grad_enabled() else None
    if model is not None:
        model.is_no_sync = not ddp.require_backward_grad_sync
        model.is_prepared = not model.is_no_sync or (model.is_prepared and not model.has_reduced)
        model.has_reduced = False
        model.forward = stacks.here()
        if _bypassed and model in _bypassed.values():
            _end_search()  # it would find this very pass


@contained(_PART)
def _before_backward(roots: Any) -> None:
    if _undo_search:
        _end_search()
    if not _state.models:
        return
    _state.position = session.journal.last_activity if session.journal else 0
    for model in _state.models.values():
        model.versions = model.gradient_versions()


@contained(_PART)
def _after_backward() -> None:
    if not _state.models:
        return
    has_communicated = not session.journal or session.journal.last_activity != _state.position
    for model in _state.models.values():
        # A communication hook may do anything, as that of local SGD does.
        if model.is_prepared and (has_communicated or getattr(model.ddp(), "_comm_hooks", None)):
            model.reason, model.has_reduced, model.was_ever_reduced = "", True, True
        elif model.gradient_versions() != model.versions:
            reason = "no_sync" if model.is_no_sync else "bypassed"
            model.reason = "not_hooked" if model.is_prepared else reason
            model.backward = stacks.here()


@contained(_PART)
def _after_grad(inputs: Any) -> None:
    for model in _state.models.values():
        if not model.has_reduced and not model.hooked.isdisjoint(map(id, inputs)):
            model.reason, model.backward = "grad", stacks.here()


@contained(_PART)
def _after_step(optimizer: Any) -> None:
    if not _state.models or hooks.is_in_backward():
        return
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    ids = list(map(id, parameters))
    stepped = _state.stepped
    if stepped is None or stepped.ids != ids or stepped.among is not _state.models:
        stepped = _state.stepped = _Stepped(ids)
    for model in stepped.models:
        if (ddp := model.ddp()) is None:
            continue
        if model.reason:
            _record(ddp, model, model.reason, model.hooked.intersection(ids))
        if model.reason == "bypassed" and model.bypass is None:
            _search_for_caller(ddp, model)
        model.is_prepared &= not model.has_reduced and not model.reason
        model.reason, model.is_no_sync = "", False
        model.has_reduced = False
    if stepped.strangers and (strangers := stepped.strangers - _state.harmless):
        with torch._C.DisableTorchFunction():
            _check_strangers(
                {id(p) for p in parameters if id(p) in strangers and p.grad is not None}
            )


def _check_strangers(strangers: set[int]) -> None:
    """DDP knows nothing of a parameter that was added, replaced or unfrozen after it was made."""
    for model in _state.models.values() if strangers else ():
        if (ddp := model.ddp()) is None:
            continue
        named = ddp.module.named_parameters()
        own = {id(p) for name, p in named if name not in ddp.parameters_to_ignore} & strangers
        late = own.difference(*(each.hooked for each in _state.models.values()))
        if late:
            _record(ddp, model, "late", late)
            strangers -= late
    _state.harmless |= strangers


def _record(ddp: Any, model: _Model, reason: str, ids: set[int]) -> None:
    journal = session.journal
    with torch._C.DisableTorchFunction():
        named = ddp.module.named_parameters()
        sizes = {name: p.numel() for name, p in named if id(p) in ids and p.grad is not None}
    if journal is None or not sizes:
        return
    places = {
        "wrapped": model.wrapped,
        "forward": model.bypass if reason == "bypassed" else model.forward,
        "backward": model.backward,
        "optimizer": stacks.here(),
    }
    journal.event(
        "unreduced",
        model=model.number,
        reason=reason,
        group=model.group,
        ever_reduced=model.was_ever_reduced,
        parameter=next(iter(sizes)),
        largest=max(sizes.values()),
        elements=sum(sizes.values()),
        **{name: stack and journal.stack_id(stack) for name, stack in places.items()},
    )


def _search_for_caller(ddp: Any, model: _Model) -> None:
    """Watch modules' calls until the next backward pass, for the line that goes around DDP."""
    compiler: Any = sys.modules.get("torch._dynamo.convert_frame")
    if compiler and getattr(compiler, "FRAME_COUNTER", 1):
        return  # compiled code may guard on the method, and would be compiled again
    _bypassed.update(dict.fromkeys(map(id, ddp.module.modules()), model))
    if not _undo_search:
        observe(torch.nn.Module, "_call_impl", _before_call)
        _undo_search.append(torch.nn.Module._call_impl)


@contained(_PART)
def _before_call(module: Any, /, *_: Any, **__: Any) -> None:
    model = _bypassed.get(id(module))
    if model is not None and model.bypass is None and torch.is_grad_enabled():
        model.bypass = stacks.here()
        if all(each.bypass for each in _bypassed.values()):
            _end_search()


def _end_search() -> None:
    if _undo_search:
        wrapper = _undo_search.pop()
        if torch.nn.Module._call_impl is wrapper:  # the job may have replaced it since
            torch.nn.Module._call_impl = wrapper.__wrapped__
        _bypassed.clear()
