"""Makes subjects, and gives one to all that a thread issues while a function runs."""

from __future__ import annotations

import inspect
from _thread import get_ident
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from ..session import SUBJECTS, contained, uncompiled
from ..thread_state import thread_states
from ..training.patching import Observer, observe
from ..writer.journal import Subject

_LONGEST_NAME = 160


def hash_of(*parts: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=6).digest(), "little")


def new_subject(name: str, **identity: object) -> Subject:
    """`identity` has the fields of `model.ops.Identity`. Without it, the name is only shown."""
    return Subject({"name": name[:_LONGEST_NAME], **({"identity": identity} if identity else {})})


def observe_method(owner: Any, name: str, before: Observer, after: Observer | None = None) -> None:
    """Like `observe`, for a method that may be static. `after` also runs if it raises."""
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    observe(owner, name, before, after, after)
    if is_static:
        setattr(owner, name, staticmethod(getattr(owner, name)))


def serve_during(owner: Any, name: str, find: Callable[..., Subject | None]) -> None:
    """`find` gets the call's arguments. Where it returns None, the caller's subject stays."""
    find = contained(SUBJECTS)(find)

    @uncompiled
    def enter(*args: Any, **kwargs: Any) -> None:
        thread = thread_states[get_ident()]
        thread.outer_subjects.append(thread.subject)
        thread.subject = find(*args, **kwargs) or thread.subject

    observe_method(owner, name, enter, _leave)


@uncompiled
def _leave(*_: Any, **__: Any) -> None:
    thread = thread_states[get_ident()]
    thread.subject = thread.outer_subjects.pop()
