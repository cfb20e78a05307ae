"""From the paths that a user gave to the files behind them, each once."""

import os
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.readers.inputs import limits
from commsan.readers.inputs.names import is_skipped_file, is_skipped_folder, natural_order
from commsan.readers.inputs.streams import cannot_read

STDIN = "-"

_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class File(NamedTuple):
    """A file or pipe to read."""

    name: str
    size: int | None  # None for a pipe
    named: bool  # given by the user, rather than found in a folder


def find_files(names: Sequence[str], gaps: list[Gap], with_events: bool = False) -> list[File]:
    """Raises `InputError` for a missing path, before anything is read."""
    finder = _Finder(gaps, with_events)
    return [file for name in dict.fromkeys(names) for file in finder.behind(name)]


class _Finder:
    """Lists the files behind each path, and remembers which it has listed."""

    def __init__(self, gaps: list[Gap], with_events: bool) -> None:
        self._gaps = gaps
        self._with_events = with_events
        self._seen: set[tuple[int, int] | str] = set()

    def behind(self, name: str) -> list[File]:
        if name in (STDIN, "/dev/stdin"):
            return [File(STDIN, None, named=True)]
        try:
            status = os.stat(name)
        except (FileNotFoundError, NotADirectoryError, ValueError) as error:
            raise InputError(f"{name or repr(name)}: no such file or folder") from error
        except OSError as error:
            self._note(name, error)
            return []
        if not self._is_new(name, status):
            return []
        if stat.S_ISDIR(status.st_mode):
            return sorted(self._walk(name), key=lambda file: natural_order(file.name))
        if stat.S_ISREG(status.st_mode):
            return [File(name, status.st_size, named=True)]
        if not stat.S_ISFIFO(status.st_mode):  # a device may never end
            self._gaps.append(Gap(file=shown_name(name), summary="is a device or a socket"))
            return []
        # A shell's `*` takes in Flight Recorder's pipes. What is written there is for the job.
        return [] if name.endswith(".pipe") else [File(name, None, named=True)]

    def _walk(self, root: str) -> Iterator[File]:
        """Go breadth first, to meet the logs before a data set uses up the limit.

        Links come last, so that a file is known by its own name rather than by "latest".
        """
        entries: deque[os.DirEntry[str]] = deque()
        links: deque[os.DirEntry[str]] = deque()
        room = limits.MAX_FILES

        def enter(folder: str) -> None:
            nonlocal room
            listed = self._list(folder, room + 1) if room >= 0 else []
            room -= len(listed)
            if folder == root or not any(e.name in _ENVIRONMENT_MARKERS for e in listed):
                for entry in sorted(listed, key=lambda entry: entry.name):
                    (links if entry.is_symlink() else entries).append(entry)

        enter(root)
        while entries or links:
            entry = (entries or links).popleft()
            try:
                if entry.is_dir():
                    if not is_skipped_folder(entry.name) and self._is_new(entry.path, entry.stat()):
                        enter(entry.path)
                elif not is_skipped_file(entry.name, self._with_events):
                    status = entry.stat()
                    if stat.S_ISREG(status.st_mode) and self._is_new(entry.path, status):
                        yield File(entry.path, status.st_size, named=False)
            except OSError as error:
                self._note(entry.path, error)
        if room < 0:
            summary = f"holds more than {limits.MAX_FILES:,} files, which is the limit"
            remedy = "Name the folders that hold the logs."
            self._gaps.append(Gap(file=root, summary=summary, remedy=remedy))

    def _list(self, folder: str, most: int) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as listing:
                return [entry for _, entry in zip(range(most), listing, strict=False)]
        except OSError as error:
            self._note(folder, error)
            return []

    def _is_new(self, name: str, status: os.stat_result) -> bool:
        # Some object-store mounts give every file the inode 0.
        identity = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(name)
        new = identity not in self._seen
        self._seen.add(identity)
        return new

    def _note(self, name: str, error: OSError) -> None:
        self._gaps.append(Gap(file=shown_name(name), summary=str(cannot_read(error))))


def shown_name(name: str) -> str:
    """Return a name that JSON can hold, although the file system's may not be UTF-8."""
    return "stdin" if name == STDIN else os.fsencode(name).decode(errors="replace")
