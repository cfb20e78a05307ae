"""Ends a launch that cannot go ahead."""

from __future__ import annotations

from typing import NoReturn


def refuse(summary: str, remedy: str) -> NoReturn:
    raise SystemExit(f"commsan: {summary}. {remedy}")
