"""A run's folder under --out, through which its supervisors hear of each other."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from commsan.model.errors import InputError
from commsan.model.recording import LeaderMessage, NodeState
from commsan.model.report import Report
from commsan.readers.recording import stored
from commsan.readers.recording.reader import BIRTH_FILE
from commsan.readers.report import load_report
from commsan.readers.source import Unreadable
from commsan.recorder.files import write_atomically

_Published = TypeVar("_Published", NodeState, LeaderMessage)


class RunFolder:
    """One node's view of the folder: it writes its own files and reads the other nodes'."""

    def __init__(self, path: Path, node: str) -> None:
        self.path, self.node = path, node
        self.own = self._folder_of(node)
        self.last_written = 0.0  # of all that has been read, by the file system's clock
        self._cache: dict[Path, tuple[tuple[int, int, int], NodeState | LeaderMessage]] = {}

    def publish(self, published: NodeState | LeaderMessage) -> None:
        path = self.own / stored.STATE_FILE
        if isinstance(published, LeaderMessage):
            path = self.path / f"{self.node}{stored.VERDICT_SUFFIX}"
        write_atomically(path, stored.encode(published), self.node)

    def report_places(self) -> list[Path]:
        """Return the folders that get this run's report, the one that users look in first."""
        return [self.path.parent, self.own] if self._is_newest() else [self.own]

    def report_of(self, node: str) -> Report | None:
        try:
            return load_report(self._folder_of(node) / "report.json")
        except InputError:
            return None

    def other_states(self) -> list[NodeState]:
        folders = map(self._folder_of, self._others(stored.NODE_SUFFIX))
        return list(self._read((each / stored.STATE_FILE for each in folders), NodeState).values())

    def other_messages(self, only: str | None = None) -> dict[str, LeaderMessage]:
        """Return them by their nodes. Naming `only` one spares a listing of the folder."""
        nodes = [only] if only else self._others(stored.VERDICT_SUFFIX)
        paths = (self.path / f"{node}{stored.VERDICT_SUFFIX}" for node in nodes)
        return {path.stem: message for path, message in self._read(paths, LeaderMessage).items()}

    def files(self, node: str) -> dict[str, stored.Stored]:
        own = self._folder_of(node)
        folders = (own, self.path.parent / stored.FLIGHT_FOLDER / own.name)
        return {name: folder / name for folder in folders for name in _listing(folder)}

    def _folder_of(self, node: str) -> Path:
        return self.path / f"{node}{stored.NODE_SUFFIX}"

    def _others(self, suffix: str) -> list[str]:
        nodes = (name.removesuffix(suffix) for name in _listing(self.path) if name.endswith(suffix))
        return [node for node in nodes if node != self.node]

    def _is_newest(self) -> bool:
        births = {}
        for name in _listing(self.path.parent):
            with contextlib.suppress(OSError):
                births[name] = (self.path.parent / name / BIRTH_FILE).stat().st_mtime_ns
        return births.get(self.path.name, 0) == max(births.values(), default=0)

    def _read(self, paths: Iterable[Path], kind: type[_Published]) -> dict[Path, _Published]:
        found = {}
        for path in paths:
            # Opened each time, since only that makes NFS look afresh.
            with contextlib.suppress(OSError, Unreadable), path.open("rb") as file:
                status = os.fstat(file.fileno())
                stamp = status.st_mtime_ns, status.st_ino, status.st_size
                self.last_written = max(self.last_written, status.st_mtime)
                if self._cache.get(path, (None,))[0] != stamp:
                    self._cache[path] = stamp, stored.decode(file.read(), kind)
            if path in self._cache and isinstance(latest := self._cache[path][1], kind):
                found[path] = latest
        return found


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
