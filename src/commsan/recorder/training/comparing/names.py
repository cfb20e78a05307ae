"""Names the parameters that are seen only through an optimizer."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from ...session import COMPARING, contained, uncompiled

_parents = WeakIdKeyDictionary()


def install() -> None:
    register_module_module_registration_hook(_on_submodule)


@uncompiled
def _on_submodule(parent: Any, name: str, child: Any) -> None:
    if not is_compiling():
        note_module(parent)


@contained(COMPARING)
def note_module(module: Any) -> None:
    _parents[module] = None


def named(optimizer: Any, chosen: list[Any]) -> list[tuple[str, Any]]:
    """Name some of an optimizer's parameters, each from the outermost module that holds it."""
    names = dict.fromkeys(map(id, chosen), "")
    for module in list(_parents.keys()) if chosen else ():
        for name, each in module.named_parameters():
            if id(each) in names:
                names[id(each)] = max(names[id(each)], name, key=len)
    places = {id(each): index for index, each in enumerate(parameters_of(optimizer))}
    return [
        (names[id(each)] or f"parameter {places[id(each)]} of the optimizer", each)
        for each in chosen
    ]


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]
