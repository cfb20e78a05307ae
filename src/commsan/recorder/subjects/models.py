"""The qualified names of the job's modules and parameters.

Only modules are referred to, and weakly: torch cannot swap a tensor that has a weak reference.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..session import SUBJECTS, contained
from ..training import hooks
from ..training.patching import observe
from ..writer.journal import Subject
from .serving import hash_of

_Value = TypeVar("_Value")

# Attributes that wrappers add to a name, on the ranks that use them.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class ByObject(Generic[_Value]):
    """A weak mapping by identity, since a job's classes may define equality."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[weakref.ref[Any], _Value]] = {}

    def get(self, key: object) -> _Value | None:
        entry = self.entries.get(id(key))
        return entry[1] if entry else None

    def set(self, key: object, value: _Value) -> None:
        entries, number = self.entries, id(key)
        entries[number] = weakref.ref(key, lambda _: entries.pop(number, None)), value


class Place(NamedTuple):
    """Where a module is in the largest model that is known to hold it."""

    name: str
    scope: int  # a hash of all the names in that model
    size: int  # how many modules that model has


class Slot(NamedTuple):
    """Where a parameter is kept."""

    module: weakref.ref[Any]
    attribute: str
    place: Place  # of the module
    subjects: dict[object, Subject]  # those that have been made of it

    @property
    def name(self) -> str:
        return f"{self.place.name}.{self.attribute}".lstrip(".")

    def parameter(self) -> Any:
        """Under ZeRO 3, indexing a module's parameters all-gathers the one that is asked for."""
        own = getattr(self.module(), "_parameters", {})
        if isinstance(own, dict):
            return dict.get(own, self.attribute)
        return dict(own.items()).get(self.attribute)  # a scripted module's


class Numbering:
    """Numbers the models of each class as they are wrapped, to tell an actor from its critic."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        hooks.on_new_world.append(self.counts.clear)

    def add(self, model: Any) -> tuple[str, int]:
        kind = class_name(model)
        self.counts[kind] += 1
        return kind, self.counts[kind]


_places: ByObject[Place] = ByObject()
_unread: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_slots: dict[tuple[int, ...], list[Slot]] = {}  # by the parameter's shape


def install() -> None:
    # Every optimizer's parameters come from the first, and a job without one calls the second.
    for name in ("named_parameters", "eval"):
        observe(Module, name, _note)


@contained(SUBJECTS)
def _note(module: Any, *_: Any, **__: Any) -> None:
    """Remember what may be a whole model. Its names are read only when one is needed."""
    if _places.get(module) is None:
        _unread[id(module)] = module


def place_of(module: Any) -> Place | None:
    if _unread:
        _read_names()
    return _places.get(module)


def slots_of_shape(shape: tuple[int, ...]) -> list[Slot] | None:
    if _unread:
        _read_names()
    return _slots.get(shape)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPED)


def scope_of(names: Iterable[str], *more: object) -> int:
    return hash_of(sorted(set(names)), *more)


def class_name(model: Any) -> str:
    while inner := [model._modules[name] for name in _WRAPPED if name in model._modules]:
        model = inner[0]
    return type(model).__name__.removeprefix("FSDP")


def label(kind: str, number: int) -> str:
    return kind if number == 1 else f"{kind} #{number}"


def _read_names() -> None:
    """Each shape that gains a slot gets a new list, without those that are gone or renamed."""
    added: dict[tuple[int, ...], list[Slot]] = {}
    models = list(_unread.values())
    _unread.clear()
    for model in models:
        for shape, slot in _read_model(model) if _places.get(model) is None else ():
            added.setdefault(shape, []).append(slot)
    for shape, slots in added.items():
        every = (*_slots.get(shape, ()), *slots)
        _slots[shape] = [each for each in every if _places.get(each.module()) is each.place]


def _read_model(model: Any) -> Iterator[tuple[tuple[int, ...], Slot]]:
    named = [(plain_name(name), module) for name, module in Module.named_modules(model)]
    scope = scope_of(name for name, _ in named)
    for name, module in named:
        known = _places.get(module)
        if known is not None and known.size >= len(named):
            continue
        place = Place(name, scope, len(named))
        _places.set(module, place)
        for attribute, parameter in module._parameters.items():
            if (shape := _shape_of(parameter)) is not None:
                yield shape, Slot(weakref.ref(module), attribute, place, {})


def _shape_of(parameter: Any) -> tuple[int, ...] | None:
    with torch._C.DisableTorchFunction():  # a subclass may gather itself when it is touched
        if parameter is None or is_lazy(parameter) or parameter.is_nested:
            return None
        return tuple(parameter.shape)
