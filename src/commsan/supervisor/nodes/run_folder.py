"""A run's folder under --out, through which its supervisors hear of each other."""

from pathlib import Path

from commsan.model.errors import InputError
from commsan.model.recording import LeaderMessage, NodeState
from commsan.model.report import Report
from commsan.readers.recording import stored
from commsan.readers.recording.published import PublishedFiles, births, listing, node_files
from commsan.readers.report import load_report
from commsan.recorder.files import write_atomically


class RunFolder:
    """One node's view of the folder: it writes its own files and reads the other nodes'."""

    def __init__(self, path: Path, node: str) -> None:
        self.path, self.node = path, node
        self.own = self._folder_of(node)
        self._states = PublishedFiles(lambda data: stored.decode(data, NodeState))
        self._messages = PublishedFiles(lambda data: stored.decode(data, LeaderMessage))

    @property
    def last_written(self) -> float:
        """Of all that has been read, by the file system's clock."""
        versions = (*self._states.versions.values(), *self._messages.versions.values())
        return max((version.written for version in versions), default=0.0)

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
        return [s for each in folders if (s := self._states.read(each / stored.STATE_FILE))]

    def other_messages(self, only: str | None = None) -> dict[str, LeaderMessage]:
        """Return them by their nodes. Naming `only` one spares a listing of the folder."""
        nodes = [only] if only else self._others(stored.VERDICT_SUFFIX)
        paths = (self.path / f"{node}{stored.VERDICT_SUFFIX}" for node in nodes)
        return {path.stem: message for path in paths if (message := self._messages.read(path))}

    def files(self, node: str) -> dict[str, stored.Stored]:
        return node_files(self.path, node)

    def _folder_of(self, node: str) -> Path:
        return self.path / f"{node}{stored.NODE_SUFFIX}"

    def _others(self, suffix: str) -> list[str]:
        nodes = (name.removesuffix(suffix) for name in listing(self.path) if name.endswith(suffix))
        return [node for node in nodes if node != self.node]

    def _is_newest(self) -> bool:
        began = births(self.path.parent)
        return began.get(self.path, 0) == max(began.values(), default=0)
