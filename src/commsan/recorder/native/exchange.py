"""How ranks ask their supervisor for the library, through a folder in the node-local spool."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..files import write_atomically
from . import cache
from .target import Target, Unavailable

FOLDER = "native"

_REQUEST, _REFUSAL = ".request", ".refused"


class Exchange:
    """Holds one request and one answer for each target, however many ranks ask."""

    def __init__(self, spool: str | Path) -> None:
        self.folder = Path(spool, FOLDER)

    def ask(self, target: Target) -> None:
        self.folder.mkdir(0o700, exist_ok=True)
        self._write(target, _REQUEST, target.encode())

    def answer_to(self, target: Target) -> bytes | None:
        """Return the library once it is there. Raises `Unavailable` if there will be none."""
        with contextlib.suppress(FileNotFoundError):
            raise Unavailable((self.folder / f"{target.key}{_REFUSAL}").read_text("utf-8"))
        found = cache.find_library([str(self.folder)], target)
        return found[1] if found else None

    def requests(self) -> list[Path]:
        return sorted(self.folder.glob(f"*{_REQUEST}"))

    def deliver(self, target: Target, library: bytes) -> None:
        cache.store_library(str(self.folder), target, library)

    def refuse(self, target: Target, reason: str) -> None:
        self._write(target, _REFUSAL, reason)

    def _write(self, target: Target, suffix: str, text: str) -> None:
        path = self.folder / f"{target.key}{suffix}"
        write_atomically(path, text.encode(errors="replace"), str(os.getpid()))
