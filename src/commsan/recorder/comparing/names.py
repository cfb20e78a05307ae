"""Names the parameters that are seen without their module."""

from __future__ import annotations

from typing import Any

from ..subjects.parameters import subject_of


def name_of(parameter: Any) -> str:
    """`replicate` also lists each parameter under a number, so the second match may be needed."""
    subjects = (subject_of(parameter, "") for _ in range(2))
    names = (str(each.fields["name"]) for each in subjects if each)
    return next((name for name in names if not name.isdecimal()), "")


def named(optimizer: Any, chosen: list[Any]) -> list[tuple[str, Any]]:
    places = {id(each): index for index, each in enumerate(parameters_of(optimizer))}
    return [
        (name_of(each) or f"parameter {places[id(each)]} of the optimizer", each) for each in chosen
    ]


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]
