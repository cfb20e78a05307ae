"""What Python has worked out about calls, kept under the native kernel's keys for it to reuse."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, TypeVar

from .writer.journal import Signature
from .writer.stacks import Stack

_Value = TypeVar("_Value")
_LIMIT = 8192


@dataclass(frozen=True, slots=True)
class KnownCall:
    """A signature, and how the buffers of an asynchronous call with it are followed."""

    signature: Signature
    group: weakref.ref[Any]
    kind: str
    is_send: bool
    has_buffers: bool
    has_results: bool
    backend_writes_versions: bool
    is_followed_in_python: bool


known_calls: dict[int, KnownCall] = {}  # by a hash of the operator and its arguments
known_sites: dict[int, Stack] = {}  # by a hash of the frames


def remember(table: dict[int, _Value], key: int, value: _Value) -> None:
    """A job whose shapes vary has no end of signatures, so a full table starts again."""
    if len(table) >= _LIMIT:
        table.clear()
    table[key] = value
