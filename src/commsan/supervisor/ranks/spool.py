"""The node-local folder of rings, drained by a thread that never waits for a shared disk."""

import contextlib
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path

from commsan.analysis.recordings.worlds import has_failed, is_victim
from commsan.model.finding import Gap
from commsan.model.lanes import EVERY_GROUP
from commsan.model.recording import RankSummary, StopReason
from commsan.recorder import crowding, format
from commsan.supervisor.ranks.generations import Generations
from commsan.supervisor.ranks.nccl_reader import NcclReader
from commsan.supervisor.ranks.rank_reader import Pause, Piece, RankReader

_PERIOD_S, _BUSY_PERIOD_S = 0.1, 0.005
_LONGEST_PERIOD_S = 1.0
_BUSY_SLOTS = format.RING_SLOTS // 16
_CALM_NS = 250_000_000  # after an uneventful drain, the next can wait this long
_SUFFIXES = (format.RING_SUFFIX, format.NCCL_SUFFIX, format.BROKEN_SUFFIX)
_PAUSE_NS = 5_000_000_000
_BACKLOG_BYTES = 64 << 20
_WORLDS_KEPT = 512
_TEARDOWN_AFTER_S = 0.5
# A scheduler may reach the ranks before us, and Python may run our handler half a second late.
_SIGNALLING_NS = 2_000_000_000
_DUPLICATE = "two worlds meet at one address and cannot be told apart, so they are not checked"


class Spool:
    """Finds this node's rings, and holds their summaries and their unarchived records."""

    def __init__(
        self,
        folder: Path,
        signalled_at: Callable[[], int | None] = lambda: None,
        is_dry_run: bool = False,
    ) -> None:
        """`signalled_at` gives the monotonic time at which a signal first asked the job to end."""
        self.folder = folder
        self._signalled_at = signalled_at
        self._is_dry_run = is_dry_run
        self._is_signalled = False
        self._lock = threading.Lock()
        self._readers: dict[str, RankReader] = {}
        self._backlog: list[Piece] = []
        self._backlog_bytes = 0
        self._skipping: set[str] = set()
        self._world_names: dict[str, str] = {}  # under which each got its generation
        self._checked: set[str] = set()  # for another world at the same address
        self._generations = Generations(self._is_recording)
        self._first_failure: dict[tuple[str, int], float] = {}
        self._problems: dict[str, None] = {}
        self._unrecorded: dict[str, str] = {}
        self._pauses: deque[Pause] = deque(maxlen=16)
        self._drained_at = time.monotonic_ns()
        self._is_uneventful = False  # the last drain found every rank active, and no news
        self._news = self._news_taken = 0

    def drain_until(self, done: threading.Event) -> None:
        period = _PERIOD_S
        while not done.wait(period):
            if period == _BUSY_PERIOD_S or self._needs_draining():
                is_busy = self.drain() > _BUSY_SLOTS * format.SLOT.size
                period = _BUSY_PERIOD_S if is_busy else self._period_s

    @property
    def _period_s(self) -> float:
        crowd = len(self._readers) if self._is_dry_run else 0
        return min(_PERIOD_S * crowding.slowdown(crowd), _LONGEST_PERIOD_S)

    def _needs_draining(self) -> bool:
        """Much of a drain's cost is the same however little it reads, and the job may pay it."""
        with self._lock:
            if not self._is_uneventful or time.monotonic_ns() - self._drained_at > _CALM_NS:
                return True
            return any(each.is_over or each.has_unread(_BUSY_SLOTS // 4) for each in self._open())

    @property
    def is_calm(self) -> bool:
        """Tell whether every rank is active, and has only made calls and steps since `take`."""
        return self._is_uneventful and self._news == self._news_taken

    def drain(self) -> int:
        """Return how many bytes the busiest ring held."""
        with self._lock:
            now = time.monotonic_ns()
            if now - self._drained_at > _PAUSE_NS:
                self._pauses.append(Pause(self._drained_at, now))
            self._discover()
            self._notice_signal()
            most, news_before = 0, self._news
            # The plugin's rings come last, so that their processes' own are known by then.
            for reader in sorted(self._open(), key=lambda each: isinstance(each, NcclReader)):
                news = reader.history.news
                try:
                    most = max(most, self._drain_one(reader))
                except Exception as error:  # one damaged ring must not cost us the others
                    reader.abandon(f"its records cannot be read: {error!r}")
                self._news += reader.is_closed or reader.history.news != news
            for plugin in self._plugins():
                plugin.time_steps()
            self._forget_old()
            busy = {host for host, plugin in self._plugins_by_host().items() if plugin.is_active}
            active = [each.is_active or each in busy for each in self._open() if each.is_rank]
            self._is_uneventful = bool(active) and all(active) and self._news == news_before
            self._drained_at = time.monotonic_ns()
            return most

    def take(self) -> tuple[list[RankSummary], list[Gap]]:
        with self._lock:
            self._news_taken = self._news
            plugins = self._plugins_by_host()
            summaries = [
                plugins[each].added_to(each) if each in plugins else each.summary()
                for each in self._ranks()
            ]
            reasons = (f"a process was not recorded: {why}" for why in self._unrecorded.values())
            return summaries, [Gap(summary=s) for s in dict.fromkeys([*self._problems, *reasons])]

    @contextlib.contextmanager
    def unarchived(self) -> Iterator[list[Piece]]:
        """Yield the records that are not archived yet. They are dropped unless the block raises."""
        with self._lock:
            pieces = list(self._backlog)
        yield pieces
        with self._lock:
            del self._backlog[: len(pieces)]
            self._backlog_bytes -= sum(len(piece.data) for piece in pieces)

    def discard_records(self) -> None:
        with self.unarchived():
            pass

    @property
    def holds_whole_world(self) -> bool:
        """A helper process may make a world of itself alone, so the largest is the one to ask."""
        with self._lock:
            facts = [reader.facts for reader in self._ranks()]
        size = max((each.world.size for each in facts), default=-1)
        ranks = {each.world.rank for each in facts}
        return len(ranks) == size or any(each.process.local_size == size for each in facts)

    @property
    def has_writers(self) -> bool:
        with self._lock:
            return bool(self._open())

    def request_dumps(self, is_stopping: bool = False) -> None:
        with self._lock:
            for reader in self._open():
                reader.request_dump(is_stopping)

    def is_dumping(self, asked_ns: int) -> bool:
        with self._lock:
            return any(reader.is_dumping(asked_ns) for reader in self._open())

    def freeze(self, reason: StopReason) -> None:
        with self._lock:
            for reader in (*self._ranks(), *self._plugins_by_host().values()):
                reader.freeze(reason)

    def _plugins(self) -> list[NcclReader]:
        return [reader for reader in self._readers.values() if isinstance(reader, NcclReader)]

    def _plugins_by_host(self) -> dict[RankReader, NcclReader]:
        return {plugin.host: plugin for plugin in self._plugins() if plugin.host}

    def _open(self) -> list[RankReader]:
        return [reader for reader in self._readers.values() if not reader.is_closed]

    def _ranks(self) -> list[RankReader]:
        return [reader for reader in self._readers.values() if reader.is_rank]

    def _is_recording(self, pid: int) -> bool:
        return any(each.facts.process.pid == pid and not each.is_over for each in self._open())

    def _discover(self) -> None:
        names = []
        with contextlib.suppress(OSError):
            names = os.listdir(self.folder)
        for name in sorted(names):
            if not name.endswith(_SUFFIXES) or name.rpartition(".")[0] in self._readers:
                continue
            path = self.folder / name
            try:
                if path.suffix == format.RING_SUFFIX:
                    self._readers[path.stem] = RankReader(path, self._pauses, self._is_dry_run)
                elif path.suffix == format.NCCL_SUFFIX:
                    self._readers[path.stem] = NcclReader(path, self._pauses)
                else:
                    # On a full disk there is no room for the reason either.
                    lines = path.read_text(errors="replace").splitlines()
                    self._unrecorded[path.stem] = lines[-1] if lines else f"{path.parent} is full"
                    if lines:
                        path.unlink()
            except (OSError, ValueError) as error:
                self._problems[f"a recording cannot be opened: {error}"] = None

    def _notice_signal(self) -> None:
        if not self._is_signalled and (at := self._signalled_at()) is not None:
            self._is_signalled = True
            for reader in self._ranks():
                reader.count_as_teardown(since_ns=at - _SIGNALLING_NS)

    def _give_generation(self, reader: RankReader) -> None:
        # A process may have been taken for a rank by its variables, before it chose its address.
        world = reader.facts.world.name
        if self._world_names.get(reader.name) == world:
            return
        self._world_names[reader.name] = world
        for plugin in self._plugins():
            if self._world_names.get(plugin.name) == world and plugin.shares_process_with(reader):
                reader.generation = plugin.generation  # it stood for the rank until now
                del self._world_names[plugin.name]
                return
        reader.generation = self._generations.generation_of(reader.summary())

    def _drain_one(self, reader: RankReader) -> int:
        now = time.monotonic()
        is_over = reader.is_over
        drained = self._queue(reader.drain(is_over))
        if isinstance(reader, NcclReader):
            reader.find_host(self._readers.values())
        if not reader.is_rank:
            reader.update_ending(is_over, in_teardown=False)
            return drained
        self._give_generation(reader)
        if reader.name not in self._checked and reader.facts.has_settings:
            self._checked.add(reader.name)
            self._check_for_duplicate(reader)
        since_failure = now - self._first_failure.get(_world_of(reader), now)
        reader.update_ending(is_over, self._is_signalled or since_failure > _TEARDOWN_AFTER_S)
        final = reader.final
        if reader.is_closed and final and (has_failed(final) or is_victim(final)):
            self._first_failure.setdefault(_world_of(reader), now)
        return drained

    def _check_for_duplicate(self, reader: RankReader) -> None:
        """Two worlds can meet at one store, under prefixes that cannot be read."""

        def identity(each: RankReader) -> object:
            return each.facts.world.name, each.facts.world.rank, each.facts.process.restart

        for other in self._open() if reader.facts.world.size > 1 else ():
            is_active = other.name in self._checked and not other.facts.has_left
            if other is not reader and is_active and identity(other) == identity(reader):
                for each in (reader, other) if not other.is_over else ():
                    each.facts.uncounted = {EVERY_GROUP: -1}
                    self._problems[_DUPLICATE] = None

    def _queue(self, pieces: list[Piece]) -> int:
        """Past the limit, leave the rest of a segment out of the archive. Digests stay whole."""
        for piece in pieces:
            if piece.starts_segment:
                self._skipping.discard(piece.recording)
            if self._backlog_bytes > _BACKLOG_BYTES:
                self._skipping.add(piece.recording)
                self._problems["--out was too slow to keep every record"] = None
            if piece.recording not in self._skipping:
                self._backlog.append(piece)
                self._backlog_bytes += len(piece.data)
        return sum(len(piece.data) for piece in pieces)

    def _forget_old(self) -> None:
        """A test suite makes worlds by the thousand. The oldest are dropped, each as a whole."""
        if len(self._readers) <= _WORLDS_KEPT:
            return
        worlds: dict[tuple[str, int], list[RankReader]] = defaultdict(list)
        for reader in self._ranks():
            worlds[_world_of(reader)].append(reader)
        for host, plugin in self._plugins_by_host().items():
            worlds[_world_of(host)].append(plugin)
        for readers in list(worlds.values())[:-_WORLDS_KEPT]:
            if all(reader.is_closed for reader in readers):
                self._problems[f"only the last {_WORLDS_KEPT} worlds are kept"] = None
                for reader in readers:
                    del self._readers[reader.name]
                    self._world_names.pop(reader.name, None)
                    self._checked.discard(reader.name)


def _world_of(reader: RankReader) -> tuple[str, int]:
    return reader.facts.world.name, reader.generation
