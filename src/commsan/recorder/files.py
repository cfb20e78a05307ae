"""Writes a file so that a reader, on any node, sees all of it or none."""

from __future__ import annotations

import contextlib
from pathlib import Path


def write_atomically(path: Path, data: bytes, writer: str, mode: int | None = None) -> None:
    """`writer` tells apart those who may write the same file at once."""
    unfinished = path.with_name(f".{path.name}.{writer}.part")
    try:
        unfinished.write_bytes(data)
        if mode is not None:
            unfinished.chmod(mode)
        unfinished.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise
