"""Lets an adapter name the NCCL communicators that a library makes, which the plugin records."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import monotonic_ns

from ..session import GROUPS, contained, session

_KEPT = 64  # a job may make a communicator in each step
_made = 0


@contextlib.contextmanager
def making_communicator(traffic: str, name: str = "") -> Iterator[None]:
    """Give `name` to the communicators that the plugin sees made in this block.

    If it sees none, the report says that `traffic` is not checked. If the block raises, there is
    no communicator and no traffic.
    """
    began = monotonic_ns()
    yield
    _record(traffic, name, began)


@contained(GROUPS)
def _record(traffic: str, name: str, began: int) -> None:
    global _made
    if session.journal:
        _made += 1
        times = {"began_ns": began, "ended_ns": monotonic_ns()}
        key = "communicator_made", _made % _KEPT
        session.journal.set_sticky(key, "communicator_made", traffic=traffic, name=name, **times)
