"""Visits every piece of free text in a report, whichever fields the model has."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from msgspec import Struct

T = TypeVar("T")

# Identifiers of ours, which readers of a report match on.
_VOCABULARY = frozenset(["cause", "severity", "certainty", "role", "status", "command"])


def map_strings(record: T, change: Callable[[str], str]) -> T:
    """Return a copy of a record of the model with `change` applied to each free string."""
    return cast(T, _mapped(record, change))


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value) if value else value
    if isinstance(value, Struct):
        fields = {name: getattr(value, name) for name in value.__struct_fields__}
        free = fields.keys() - _VOCABULARY - ({"action"} if "schema" in fields else set())
        return type(value)(
            **{name: _mapped(old, change) if name in free else old for name, old in fields.items()}
        )
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
        return tuple(_mapped(item, change) for item in value)
    return value
