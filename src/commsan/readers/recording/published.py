"""Reads the files that supervisors keep replacing, and decodes each version once."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Generic, NamedTuple, TypeVar

from commsan.readers.inputs.streams import cannot_read
from commsan.readers.recording import stored
from commsan.readers.recording.reader import BIRTH_FILE, LIMIT_MIB
from commsan.readers.source import Unreadable

T = TypeVar("T")


class Version(NamedTuple):
    written: float  # by the file system's clock
    inode: int
    size: int

    @classmethod
    def of(cls, file: BinaryIO) -> "Version":
        """Take an open file, since only opening one makes NFS look afresh."""
        status = os.fstat(file.fileno())
        return cls(status.st_mtime, status.st_ino, status.st_size)


class PublishedFiles(Generic[T]):
    """Keeps the last content that could be read of each file of one kind."""

    def __init__(self, decode: Callable[[bytes], T]) -> None:
        self._decode = decode
        self._contents: dict[Path, T] = {}
        self.versions: dict[Path, Version] = {}  # the latest, readable or not
        self.damage: dict[Path, str] = {}

    def read(self, path: Path) -> T | None:
        try:
            with path.open("rb") as file:
                version = Version.of(file)
                if self.versions.get(path) != version or path in self.damage:
                    self.versions[path] = version
                    if version.size > LIMIT_MIB << 20:
                        raise Unreadable(f"is larger than {LIMIT_MIB} MiB, which is the limit")
                    self._contents[path] = self._decode(file.read())
            self.damage.pop(path, None)
        except FileNotFoundError:
            pass
        except OSError as error:
            self.damage[path] = str(cannot_read(error))
        except Unreadable as damage:
            self.damage[path] = str(damage)
        return self._contents.get(path)


def listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def births(out: Path) -> dict[Path, float]:
    """Return when each run under --out began, by the file system's clock."""
    found = {}
    for name in listing(out):
        try:
            found[out / name] = (out / name / BIRTH_FILE).stat().st_mtime
        except OSError:
            continue
    return found


def node_files(run: Path, node: str) -> dict[str, stored.Stored]:
    """Return a node's records, output and dumps, by their names."""
    own = f"{node}{stored.NODE_SUFFIX}"
    folders = (run / own, run.parent / stored.FLIGHT_FOLDER / own)
    return {name: folder / name for folder in folders for name in listing(folder)}
