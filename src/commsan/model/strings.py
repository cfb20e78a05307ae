"""Visits every piece of free text in a report, whichever fields the model has."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from msgspec import Struct, structs

T = TypeVar("T")

# Identifiers of ours, which readers of a report match on. So is every `Literal`.
_VOCABULARY = frozenset(["cause", "command"])


def map_strings(record: T, change: Callable[[str], str]) -> T:
    """Return a copy of a record of the model with `change` applied to each free string."""
    return cast(T, _mapped(record, change))


@cache
def _free_fields(record: type[Struct]) -> frozenset[str]:
    return frozenset(
        field.name
        for field in structs.fields(record)
        if field.name not in _VOCABULARY
        and all(get_origin(each) is not Literal for each in (field.type, *get_args(field.type)))
    )


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value) if value else value
    if isinstance(value, Struct):
        fields = {name: getattr(value, name) for name in value.__struct_fields__}
        free = _free_fields(type(value))
        return type(value)(
            **{name: _mapped(old, change) if name in free else old for name, old in fields.items()}
        )
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
        return tuple(_mapped(item, change) for item in value)
    return value
