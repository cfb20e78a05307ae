"""Keeps built libraries, and the reasons why others could not be built, under their keys.

Code is run from it, so a folder and a file must belong to the user or to root, and be nobody
else's to write. Both are checked once they are open, and a file ends in a hash of its name and
content. So whoever can swap a parent folder or a link can hide a library, but not supply one.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ...version import __version__
from ..files import write_atomically
from .target import Buildable, Unavailable

VARIABLE = "COMMSAN_CACHE"

_FILES_KEPT = 32
_FAILURE_KEPT_S = 24 * 3600
_HASH_BYTES = hashlib.sha256().digest_size
_OUR_FILE = re.compile(r"\.?recorder-[0-9a-f]{32}\..+")


def folders() -> list[str]:
    """Return where to look for a library. A new one goes into the last."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = [os.path.join(home, "commsan")] if os.path.isabs(home) else []
    chosen = [os.path.abspath(os.environ[VARIABLE])] if os.environ.get(VARIABLE) else usual
    if chosen and may_write(Path(chosen[0])):
        return chosen
    return [*chosen, *temporary_folders()]


def temporary_folders() -> list[str]:
    try:
        return [os.path.join(tempfile.gettempdir(), f"commsan-cache-{os.geteuid()}")]
    except OSError:
        return []


def may_write(folder: Path) -> bool:
    nearest = _existing(folder)[0]
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def objection_to_loading_from(folder: Path) -> str:
    """A library that is loaded by its path is only as safe as every folder above it.

    TMPDIR is trusted as it is, since the spool lies there too.
    """
    existing = _existing(folder)
    if os.statvfs(existing[0]).f_flag & os.ST_NOEXEC:
        return f"{folder} is mounted noexec"
    trusted = {up for each in temporary_folders() for up in _existing(Path(each).parent.resolve())}
    for path in existing:
        status = os.lstat(path)
        is_sticky = path != folder and status.st_mode & stat.S_ISVTX and status.st_uid == 0
        if path not in trusted and not is_sticky and (objection := _objection(status)):
            return f"{path} is not trusted: {objection}"
    return ""


def make_folder(path: Path) -> Path:
    path.mkdir(0o755, parents=True, exist_ok=True)
    with _opened_folder(path):
        return path


def find_library(places: list[str], target: Buildable) -> tuple[Path, bytes] | None:
    """A damaged library counts as none, so that it is built again."""
    for path in (Path(place, target.library_name) for place in places):
        if library := _read(path):
            return path, library
    return None


def store_library(folder: str, target: Buildable, library: bytes) -> Path:
    return _store(Path(folder, target.library_name), library)


def find_failure(places: list[str], target: Buildable, command: list[str]) -> str:
    """Return why this build failed lately. Another compiler or commsan gets a try of its own."""
    for path in (Path(place, _failure_name(target, command)) for place in places):
        if reason := _read(path, newer_than=time.time() - _FAILURE_KEPT_S):
            return f"{reason.decode()} (remembered; `commsan build` tries again)"
    return ""


def store_failure(folder: str, target: Buildable, command: list[str], reason: str) -> None:
    _store(Path(folder, _failure_name(target, command)), reason.encode(errors="replace"))


def _store(path: Path, content: bytes) -> Path:
    make_folder(path.parent)
    write_atomically(path, content + _hash(path, content), os.urandom(8).hex(), 0o644)
    _drop_oldest(path.parent)
    return path


def _read(path: Path, newer_than: float = 0.0) -> bytes | None:
    try:
        with _opened_folder(path.parent) as folder:
            flags = os.O_RDONLY | os.O_NONBLOCK  # a pipe in its place would block
            with open(os.open(path.name, flags, dir_fd=folder), "rb") as file:
                status = os.fstat(file.fileno())
                is_usable = stat.S_ISREG(status.st_mode) and not _objection(status)
                data = file.read() if is_usable and status.st_mtime >= newer_than else b""
    except OSError:
        return None
    content = data[:-_HASH_BYTES]
    return content if data[-_HASH_BYTES:] == _hash(path, content) else None


@contextlib.contextmanager
def _opened_folder(path: Path) -> Iterator[int]:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if objection := _objection(os.lstat(path)) or _objection(os.fstat(folder)):
            raise Unavailable(f"the cache {path} is not trusted: {objection}; set {VARIABLE}")
        yield folder
    finally:
        os.close(folder)


def _objection(status: os.stat_result) -> str:
    if status.st_uid not in (0, os.geteuid()):
        return "another user owns it"
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not stat.S_ISLNK(status.st_mode)
    return "others can write to it" if is_open else ""


def _existing(folder: Path) -> list[Path]:
    return [path for path in (folder, *folder.parents) if os.path.exists(path)]


def _drop_oldest(folder: Path) -> None:
    """A job is not harmed by this, as each rank runs a copy of its own."""

    def last_use(entry: os.DirEntry[str]) -> float:
        return max(entry.stat().st_atime, entry.stat().st_mtime)

    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        ours = (entry for entry in entries if _OUR_FILE.fullmatch(entry.name))
        for entry in sorted(ours, key=last_use)[:-_FILES_KEPT]:
            os.unlink(entry)


def _hash(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _failure_name(target: Buildable, command: list[str]) -> str:
    compiler = os.stat(command[0])
    tools = ascii((command, compiler.st_size, compiler.st_mtime_ns, __version__))
    return f"recorder-{target.key}.{hashlib.sha256(tools.encode()).hexdigest()[:16]}.failed"
