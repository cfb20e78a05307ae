"""Announces each time that the job's Python gets a made-up value."""

from __future__ import annotations

from collections.abc import Callable

listeners: list[Callable[[], None]] = []


def note_made_up_read() -> None:
    for listener in listeners:
        listener()
