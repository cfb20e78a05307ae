"""The node-local folder of rings, drained by a thread that never waits for a shared disk."""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path

from commsan.analysis.recordings.worlds import has_failed, is_victim
from commsan.model.finding import Gap
from commsan.model.lanes import EVERY_GROUP
from commsan.model.recording import RankSummary, StopReason, world_name
from commsan.recorder import format
from commsan.supervisor.ranks.attempts import Attempts
from commsan.supervisor.ranks.rank_reader import Pause, Piece, RankReader

_PERIOD_S, _BUSY_PERIOD_S = 0.1, 0.005
_BUSY_BYTES = format.RING_SLOTS * format.SLOT.size // 16
_PAUSE_NS = 5_000_000_000
_BACKLOG_BYTES = 64 << 20
_WORLDS_KEPT = 512
_TEARDOWN_AFTER_S = 0.5
_TWINS = "two worlds meet at one address and cannot be told apart, so they are not checked"


class Spool:
    def __init__(self, folder: Path, is_signalled: Callable[[], bool] = lambda: False) -> None:
        self.folder = folder
        self._is_signalled = is_signalled
        self._lock = threading.Lock()
        self._followers: dict[str, RankReader] = {}
        self._backlog: list[tuple[str, Piece]] = []
        self._backlog_bytes = 0
        self._skipping: set[str] = set()
        self._named: dict[str, str] = {}
        self._checked: set[str] = set()  # for a twin
        self._attempts = Attempts(self._is_recording)
        self._first_failure: dict[tuple[str, int], float] = {}
        self._problems: dict[str, None] = {}
        self._unrecorded: dict[str, str] = {}
        self._pauses: deque[Pause] = deque(maxlen=16)
        self._drained_at = time.monotonic_ns()

    def drain_until(self, done: threading.Event) -> None:
        period = _PERIOD_S
        while not done.wait(period):
            period = _BUSY_PERIOD_S if self.drain() > _BUSY_BYTES else _PERIOD_S

    def drain(self) -> int:
        """Return how many bytes the busiest ring held."""
        with self._lock:
            now = time.monotonic_ns()
            if now - self._drained_at > _PAUSE_NS:
                self._pauses.append((self._drained_at, now))
            self._discover()
            most = 0
            for follower in self._open():
                try:
                    most = max(most, self._follow(follower))
                except Exception as error:  # one damaged ring must not cost us the others
                    follower.abandon(f"its records cannot be read: {error!r}")
            self._forget_old()
            self._drained_at = time.monotonic_ns()
            return most

    def take(self) -> tuple[list[RankSummary], list[Gap]]:
        with self._lock:
            summaries = [follower.summary() for follower in self._ranks()]
            reasons = (f"a process was not recorded: {why}" for why in self._unrecorded.values())
            return summaries, [Gap(summary=s) for s in dict.fromkeys([*self._problems, *reasons])]

    @contextlib.contextmanager
    def unarchived(self) -> Iterator[list[tuple[str, Piece]]]:
        """Lend the records that are not archived yet, and keep them if that fails."""
        with self._lock:
            pieces = list(self._backlog)
        yield pieces
        with self._lock:
            del self._backlog[: len(pieces)]
            self._backlog_bytes -= sum(len(piece[1]) for _, piece in pieces)

    def discard_records(self) -> None:
        with self.unarchived():
            pass

    @property
    def holds_whole_world(self) -> bool:
        """A helper process may make a world of itself alone, so the largest is the one to ask."""
        with self._lock:
            histories = [follower.history for follower in self._ranks()]
        size = max((history.facts["size"] for history in histories), default=-1)
        ranks = {history.facts["rank"] for history in histories}
        return len(ranks) == size or any(history.local_size == size for history in histories)

    @property
    def has_writers(self) -> bool:
        with self._lock:
            return bool(self._open())

    def request_dumps(self, is_stopping: bool = False) -> None:
        with self._lock:
            for follower in self._open():
                follower.request_dump(is_stopping)

    def freeze(self, reason: StopReason) -> None:
        with self._lock:
            for follower in self._ranks():
                follower.freeze(reason)

    def _open(self) -> list[RankReader]:
        return [follower for follower in self._followers.values() if not follower.is_closed]

    def _ranks(self) -> list[RankReader]:
        return [follower for follower in self._followers.values() if follower.history.has_rank]

    def _is_recording(self, pid: int) -> bool:
        return any(f.history.facts.get("pid") == pid and not f.is_over for f in self._open())

    def _discover(self) -> None:
        for path in sorted(self.folder.glob("*")):
            try:
                if path.suffix == format.RING_SUFFIX and path.stem not in self._followers:
                    self._followers[path.stem] = RankReader(path, self._pauses)
                elif path.suffix == format.BROKEN_SUFFIX:
                    # On a full disk there is no room for the reason either.
                    lines = path.read_text(errors="replace").splitlines()
                    self._unrecorded[path.stem] = lines[-1] if lines else f"{path.parent} is full"
                    if lines:
                        path.unlink()
            except (OSError, ValueError) as error:
                self._problems[f"a recording cannot be opened: {error}"] = None

    def _follow(self, follower: RankReader) -> int:
        now = time.monotonic()
        is_over = follower.is_over
        drained = self._queue(follower, follower.drain(is_over))
        if not follower.history.has_rank:
            follower.settle(is_over, in_teardown=False)
            return drained
        # A process may have been taken for a rank by its variables, before it chose its address.
        if self._named.get(follower.name) != _world_of(follower)[0]:
            self._named[follower.name] = _world_of(follower)[0]
            follower.generation = self._attempts.generation_of(follower.summary())
        if follower.name not in self._checked and "variables" in follower.history.facts:
            self._checked.add(follower.name)
            self._look_for_twin(follower)
        since_failure = now - self._first_failure.get(_world_of(follower), now)
        follower.settle(is_over, self._is_signalled() or since_failure > _TEARDOWN_AFTER_S)
        final = follower.final
        if follower.is_closed and final and (has_failed(final) or is_victim(final)):
            self._first_failure.setdefault(_world_of(follower), now)
        return drained

    def _look_for_twin(self, follower: RankReader) -> None:
        """Two worlds can meet at one store, under prefixes that cannot be read."""

        def role(each: RankReader) -> object:
            facts = each.history.facts
            return _world_of(each)[0], facts["rank"], facts["restart"]

        for other in self._open() if follower.history.facts["size"] > 1 else ():
            is_at_work = other.name in self._checked and "has_left" not in other.history.facts
            if other is not follower and is_at_work and role(other) == role(follower):
                for each in (follower, other) if not other.is_over else ():
                    each.history.facts["uncounted"] = {EVERY_GROUP: -1}
                    self._problems[_TWINS] = None

    def _queue(self, follower: RankReader, pieces: list[Piece]) -> int:
        """Past the limit, leave the rest of a segment out of the archive. Digests stay whole."""
        for piece in pieces:
            if piece[2]:
                self._skipping.discard(follower.name)
            if self._backlog_bytes > _BACKLOG_BYTES:
                self._skipping.add(follower.name)
                self._problems["--out was too slow to keep every record"] = None
            if follower.name not in self._skipping:
                self._backlog.append((follower.name, piece))
                self._backlog_bytes += len(piece[1])
        return sum(len(piece[1]) for piece in pieces)

    def _forget_old(self) -> None:
        """A test suite makes worlds by the thousand. The oldest give way, whole."""
        if len(self._followers) <= _WORLDS_KEPT:
            return
        worlds: dict[tuple[str, int], list[RankReader]] = defaultdict(list)
        for follower in self._ranks():
            worlds[_world_of(follower)].append(follower)
        for followers in list(worlds.values())[:-_WORLDS_KEPT]:
            if all(follower.is_closed for follower in followers):
                self._problems[f"only the last {_WORLDS_KEPT} worlds are kept"] = None
                for follower in followers:
                    del self._followers[follower.name]
                    self._named.pop(follower.name, None)
                    self._checked.discard(follower.name)


def _world_of(follower: RankReader) -> tuple[str, int]:
    facts = follower.history.facts
    return world_name(facts["address"], facts["nth"]), follower.generation
