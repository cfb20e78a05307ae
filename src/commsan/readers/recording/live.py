"""Follows the newest run in a folder from outside the job, without writing or reading records."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.news import RunNews
from commsan.model.recording import LeaderMessage, NodeState
from commsan.model.report import Report
from commsan.readers.inputs.files import shown_name
from commsan.readers.inputs.names import natural_order
from commsan.readers.recording import stored
from commsan.readers.recording.published import PublishedFiles, Version, births, listing, node_files
from commsan.readers.recording.reader import BIRTH_FILE, checked_message, checked_state
from commsan.readers.recording.silences import LONG_S, Look, Silences
from commsan.readers.report import load_report

_PAUSE_S = 0.25
_NOT_YET = "A job shows there once a rank calls init_process_group."


class NoRun(InputError):
    """The folder has no run that can be read, though it may have one later."""


class LiveFolder:
    """`path` is an --out, or the folder of one run or node in it."""

    def __init__(self, path: Path, trusts_times: bool = True) -> None:
        self.path = path.absolute()
        self.run: Path | None = None
        self._shown = shown_name(str(path))
        self._states = PublishedFiles(checked_state)
        self._messages = PublishedFiles(checked_message)
        self._silences = Silences(trusts_times)

    def news(self, within_s: float = math.inf) -> RunNews:
        """Read the newest run. Where its files seem old, watch a few seconds for them to change.

        Those that seem older than `within_s` are taken to be so.
        """
        news, leader = self._look()
        while any(seconds < within_s for seconds in self._silences.doubtful):
            time.sleep(_PAUSE_S)
            news, leader = self._look()
        return news._replace(report=self._report_of(leader) if leader else None)

    def files(self, node: str) -> Mapping[str, stored.Stored]:
        return node_files(self.run, node) if self.run else {}

    def _look(self) -> tuple[RunNews, Path | None]:
        """Return the news, and the folder of the node that leads."""
        began, wall = time.monotonic(), time.time()
        starting = self._starting()  # first, since each goes only once its run has a folder
        if (run := self._newest_run()) != self.run:
            self.run = run
            self._states = PublishedFiles(checked_state)
            self._messages = PublishedFiles(checked_message)
        nodes, unfinished = self._read_states(run) if run else ([], {})
        leader, message = self._leader(run) if run else (None, None)
        for node in message.finished_nodes if message else ():
            unfinished.pop(node, None)
        # One that is older than the run's last word was left by a supervisor that was killed.
        last = max((each.written for each in self._states.versions.values()), default=0.0)
        starting = {name: each for name, each in starting.items() if each.written > last}
        look = Look(began, wall, time.monotonic() - began)
        silences = self._silences.update(starting | unfinished, look)
        folder = shown_name(str(self.path))
        if starting and all(silences[node].is_long for node in unfinished):
            latest = max(starting, key=lambda name: starting[name].written)
            theirs = {name: silences[name] for name in starting}
            return RunNews(folder, "", [], theirs, self._messages.read(self.path / latest)), None
        damage = self._states.damage | self._messages.damage
        gaps = [Gap(file=shown_name(str(path)), summary=why) for path, why in damage.items()]
        if run is None or (gaps and not nodes):
            raise self._nothing(gaps)
        ours = {node: silences[node] for node in unfinished}
        return RunNews(folder, shown_name(run.name), nodes, ours, message, None, (*gaps,)), leader

    def _newest_run(self) -> Path | None:
        if self.path.suffix == stored.NODE_SUFFIX and os.path.isfile(self.path / stored.STATE_FILE):
            return self.path.parent
        if began := births(self.path):
            return max(began, key=lambda run: (began[run], natural_order(run.name)))
        is_run = os.path.isfile(self.path / BIRTH_FILE) or _node_folders(self.path)
        return self.path if is_run else None

    def _starting(self) -> dict[str, Version]:
        """Return the files of the nodes that have no rank yet."""
        names = (name for name in listing(self.path) if name.endswith(stored.STARTING_SUFFIX))
        versions = {name: _version_of(self.path / name) for name in names}
        return {name: each for name, each in versions.items() if each}

    def _read_states(self, run: Path) -> tuple[list[NodeState], dict[str, Version]]:
        """Return the states, and the files of all nodes that are not known to have finished."""
        nodes, unfinished = [], {}
        for folder in _node_folders(run):
            path = folder / stored.STATE_FILE
            if state := self._states.read(path):
                nodes.append(state)
            if not (state and state.is_finished) and path in self._states.versions:
                unfinished[state.node if state else folder.stem] = self._states.versions[path]
        if not self._states.versions and (birth := _version_of(run / BIRTH_FILE)):
            unfinished[BIRTH_FILE] = birth  # its first node is about to write
        return nodes, unfinished

    def _leader(self, run: Path) -> tuple[Path | None, LeaderMessage | None]:
        """A node that has ceased to lead leaves its last message behind."""
        paths = (run / name for name in listing(run) if name.endswith(stored.VERDICT_SUFFIX))
        messages = {path: message for path in paths if (message := self._messages.read(path))}
        written = {path: self._messages.versions[path].written for path in messages}
        newest = max(written.values(), default=0.0)
        recent = [path for path in messages if written[path] > newest - LONG_S]
        if not recent:
            return None, None
        best = min(
            recent, key=lambda p: (-len(messages[p].finished_nodes), messages[p].lowest_rank)
        )
        return best.with_suffix(stored.NODE_SUFFIX), messages[best]

    def _report_of(self, leader: Path) -> Report | None:
        with suppress(InputError):
            return load_report(leader / "report.json")
        return None

    def _nothing(self, gaps: list[Gap]) -> InputError:
        if gaps:
            return NoRun(f"nothing readable: {gaps[0].file} {gaps[0].summary}")
        try:
            os.listdir(self.path)
        except FileNotFoundError:
            return NoRun(f"{self._shown}: no such folder. {_NOT_YET}")
        except NotADirectoryError:
            return InputError(
                f"{self._shown}: is no folder. commsan diagnose reads files and archives."
            )
        except OSError as error:
            return InputError(f"{self._shown}: cannot be read: {error.strerror}")
        return NoRun(f"{self._shown}: holds no recorded run. {_NOT_YET}")


def _node_folders(run: Path) -> list[Path]:
    return [run / name for name in listing(run) if name.endswith(stored.NODE_SUFFIX)]


def _version_of(path: Path) -> Version | None:
    with suppress(OSError), path.open("rb") as file:
        return Version.of(file)
    return None
