"""Writes a file so that a reader, on any node, sees all of it or none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path


def write_atomically(path: Path, data: bytes, writer: str, mode: int | None = None) -> None:
    with replacing(path, writer) as unfinished:
        unfinished.write_bytes(data)
        if mode is not None:
            unfinished.chmod(mode)


@contextlib.contextmanager
def replacing(path: Path, writer: str) -> Iterator[Path]:
    """Yield a file to write in its place. `writer` tells apart those who may do so at once."""
    unfinished = path.with_name(f".{path.name}.{writer}.part")
    try:
        yield unfinished
        unfinished.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise
