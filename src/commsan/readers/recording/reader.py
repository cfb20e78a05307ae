"""Reads the folders that `commsan run` leaves, and picks the newest run among them."""

import dataclasses
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath

from msgspec.structs import replace

from commsan.knowledge.masking import masked
from commsan.knowledge.variables import known_values_only
from commsan.model.finding import Gap
from commsan.model.recording import LeaderMessage, NodeState, RankSummary
from commsan.readers.recording import limits, stored
from commsan.readers.source import Source, Unreadable

LIMIT_MIB = 256
BIRTH_FILE, BIRTH_MAGIC = "started", b"commsanB"  # tells supervisors which folder is their run's
_SAME_START_NS = 600 * 10**9


@dataclass(frozen=True)
class Recorded:
    """One run: each node's state, the leaders' messages, and access to the segments."""

    nodes: list[NodeState]
    verdicts: list[LeaderMessage]
    files: stored.Files
    folder: PurePath | None = None  # as it was named, where it was read from files


class RecordingReader:
    """Collects the files of recorded runs from among the inputs of a command."""

    def __init__(self) -> None:
        self._states: dict[PurePath, list[NodeState]] = defaultdict(list)
        self._verdicts: dict[PurePath, list[LeaderMessage]] = defaultdict(list)
        self._files: dict[str, dict[str, stored.Stored]] = defaultdict(dict)
        self._first_name = ""

    def accepts(self, source: Source) -> bool:
        path = PurePath(source.name)
        own = source.head.startswith((stored.STATE_MAGIC, stored.VERDICT_MAGIC, BIRTH_MAGIC))
        return own or path.parent.suffix == stored.NODE_SUFFIX

    def read(self, source: Source) -> None:
        path = PurePath(source.name)
        if source.head.startswith(BIRTH_MAGIC) or path.suffix in (".part", stored.STARTING_SUFFIX):
            return
        self._first_name = self._first_name or source.name
        if source.head.startswith(stored.VERDICT_MAGIC):
            verdict = checked_message(source.read_whole(LIMIT_MIB))
            self._verdicts[path.parent].append(verdict)
        elif path.name == stored.STATE_FILE or source.head.startswith(stored.STATE_MAGIC):
            state = checked_state(source.read_whole(LIMIT_MIB))
            self._states[path.parent.parent].append(state)
        else:
            kept = source.path or stored.Unpacked(source.read_whole(LIMIT_MIB), source.name)
            self._files[path.parent.stem][path.name] = kept
            if path.suffix == ".segment" and not source.head.startswith(stored.SEGMENT_MAGIC):
                raise Unreadable(stored.BAD_MAGIC)

    def finish(self, gaps: list[Gap]) -> Recorded | None:
        if not self._states:
            if self._files:
                remedy = "Give the whole folder that commsan run wrote."
                summary = "is part of a run whose state is missing"
                gaps.append(Gap(file=self._first_name, summary=summary, remedy=remedy))
            return None
        folders = self._newest_run()
        if others := len(self._states) - len(folders):
            summary = f"is the run that was diagnosed; {others} more beside it were not"
            remedy = "Name a run's own folder to diagnose it."
            gaps.append(Gap(file=str(folders[0]), summary=summary, remedy=remedy))
        states = sorted((s for f in folders for s in self._states[f]), key=lambda s: s.beat)
        nodes = {state.node: state for state in states}  # of two copies, the later
        verdicts = [verdict for folder in folders for verdict in self._verdicts[folder]]
        return Recorded(list(nodes.values()), verdicts, self._files_of, folders[0])

    def _files_of(self, node: str) -> Mapping[str, stored.Stored]:
        return self._files.get(node, {})

    def _newest_run(self) -> list[PurePath]:
        """Return its folder, and any separate folders in which other nodes kept the same run."""
        states = self._states
        starts = {f: max(state.started_ns for state in each) for f, each in states.items()}
        newest, *older = sorted(states, key=lambda folder: -starts[folder])
        run, chosen = states[newest][0].run, [newest]
        holders = {(s.rank, s.generation): n.node for n in states[newest] for s in n.ranks}
        numbered = re.compile(rf"{re.escape(run)}(-\d+)?")
        searched = {newest.parent} if numbered.fullmatch(newest.name) else set()
        for folder in older:
            if states[folder][0].run != run or folder.parent in searched:
                continue
            if numbered.fullmatch(folder.name):
                searched.add(folder.parent)  # it is an --out, whose other runs are earlier ones
                # Clocks may differ, and so may the number of runs that a node has seen.
                if folder.name != newest.name and starts[newest] - starts[folder] > _SAME_START_NS:
                    continue
            theirs = {(s.rank, s.generation): n.node for n in states[folder] for s in n.ranks}
            if all(holders.get(rank, node) == node for rank, node in theirs.items()):
                chosen.append(folder)
                holders.update(theirs)
        return chosen


def checked_message(data: bytes) -> LeaderMessage:
    message = stored.decode(data, LeaderMessage)
    limits.check_message(message)
    return message


def checked_state(data: bytes) -> NodeState:
    state = stored.decode(data, NodeState)
    limits.check_state(state)
    return replace(state, ranks=tuple(map(_without_secrets, state.ranks)))


def on_disk(source: Source, cleanup: ExitStack) -> Source:
    """Unpack an archive's segments, which would otherwise all be held in memory."""
    if source.path or not source.head.startswith(stored.SEGMENT_MAGIC):
        return source
    descriptor, name = tempfile.mkstemp(prefix="commsan-")
    cleanup.callback(os.unlink, name)
    with open(descriptor, "wb") as file:
        shutil.copyfileobj(source.stream, file)
    return dataclasses.replace(source, path=Path(name))


def without_empty_files(gaps: list[Gap]) -> list[Gap]:
    """A run's folder holds files that are empty by design."""
    return [gap for gap in gaps if gap.summary != "is empty" or gap.file.endswith(".segment")]


def _without_secrets(summary: RankSummary) -> RankSummary:
    """Older recordings may hold values that the recorder now masks."""
    variables = dict(_known_values_only(tuple(summary.variables.items())))
    return replace(
        summary, variables=variables, failure=summary.failure and masked(summary.failure)
    )


@lru_cache(maxsize=16)  # thousands of ranks have the same few
def _known_values_only(variables: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    return tuple(known_values_only(dict(variables)).items())
