"""All the ranks of a job. Each public method of Rank is a request that a host can make.

No event walks the ranks, apart from the members of a collective or a meeting as it ends.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .clock import Alarm, Clock
from .flight_recorder import Call, FlightRecorder, Group
from .operations import LAUNCH_QUEUE_DEPTH, Launch, Membership
from .settings import Settings
from .streams import Device, Fabric
from .watchdogs import Clocks, HookedWatchdog, Log, NcclWatchdog, Place, Watchdog


class Blocked(NamedTuple):
    """The reply to a request that keeps the host waiting. Its rank is `stirred` as that may end."""

    is_over: Callable[[], bool]
    answer: Callable[[], object] = lambda: None


class Timeout(NamedTuple):
    rank: Rank
    log: Log


@dataclass
class _Meeting:
    arrived: dict[int, Rank] = field(default_factory=dict)
    users: dict[Hashable, list[int]] = field(default_factory=dict)  # of each GPU that is known
    ends: float = math.inf


class Cluster:
    def __init__(self) -> None:
        self.clocks = Clocks(Clock(), Clock())
        self.fabric = Fabric()
        self.meetings: dict[Hashable, _Meeting] = {}
        self.stirred: set[Rank] = set()  # whose waits may have ended; the caller empties it
        self.timeouts: list[Timeout] = []
        self.rank_lists: dict[tuple[int, ...], tuple[int, ...]] = {}  # one copy of each

    @property
    def now(self) -> float:
        return self.clocks.wall.now

    def join(self, settings: Settings) -> Rank:
        return Rank(self, settings)

    def leave(self, rank: Rank, ends_launches: bool = True) -> None:
        """A process has ended, and usually its kernels with it."""
        for watchdog in rank.watchdogs.values():
            watchdog.stop()
        if ends_launches:
            rank.device.abort(rank.device.unfinished)

    def advance(self, now: float, waited: float | None = None) -> list[Timeout]:
        """Move the clock on, and that of timeouts to `waited`, or else to the same time."""
        self.clocks.wall.advance(now)
        self.clocks.waiting.advance(now if waited is None else waited)
        timeouts, self.timeouts = self.timeouts, []
        return timeouts

    def next_event(self) -> float:
        """Return when to advance next, if both clocks show the same time."""
        return min(clock.next_event for clock in self.clocks)


class Rank:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster, self.settings = cluster, settings
        self.device = Device(cluster.fabric, settings.eager_bytes, self._on_finish)
        self.recorder = FlightRecorder(settings.buffer_size)
        self.watchdogs: dict[int, Watchdog] = {}
        self._watchers: dict[int, Watchdog] = {}  # by launch
        self._end_of_lag = Alarm(cluster.clocks.wall, self.device.release)

    def _on_finish(self, launch: int) -> None:
        if watchdog := self._watchers.pop(launch, None):
            watchdog.finished(launch)
        self._stir()

    def _on_timeout(self, log: Log) -> None:
        self._cluster.timeouts.append(Timeout(self, log))

    def _stir(self) -> None:
        self._cluster.stirred.add(self)

    def open_group(self, group: Group) -> None:
        group = group._replace(ranks=self._cluster.rank_lists.setdefault(group.ranks, group.ranks))
        uses_hook = self.settings.generation.uses_hook
        self.watchdogs[group.id] = (HookedWatchdog if uses_hook else NcclWatchdog)(
            group, self.settings, self.recorder, self._cluster.clocks, self._on_timeout
        )
        if uses_hook:
            self.recorder.describe(group)

    def connect(self, group: int | None, member: Membership, gpu: Hashable = None) -> Blocked:
        """Wait for all of a communicator's members. No watchdog times this.

        The answer is another member that is on the same GPU, if there is one.
        """
        if group is not None:
            self.recorder.describe(self.watchdogs[group].group)
        cluster = self._cluster
        meeting = cluster.meetings.setdefault(member.key, _Meeting())
        meeting.arrived[member.rank] = self
        users = [] if gpu is None else meeting.users.setdefault(gpu, [])
        users.append(member.rank)
        if len(meeting.arrived) == member.size:
            meeting.ends = cluster.now + self.settings.connect_s
            del cluster.meetings[member.key]
            stir = functools.partial(cluster.stirred.update, meeting.arrived.values())
            cluster.clocks.wall.call_at(meeting.ends, stir)
        return Blocked(
            lambda: meeting.ends <= cluster.now,
            lambda: min((user for user in users if user != member.rank), default=None),
        )

    def note_split(self, group: int) -> None:
        self.watchdogs[group].note_split()

    def record(self, group: int, call: Call, place: Place, is_captured: bool) -> int:
        return self.watchdogs[group].record(call, place, is_captured)

    def launch(self, launch: Launch, group: int, ticket: int | None) -> None:
        """Queue work. A graph's has no ticket."""
        if ticket is not None:
            self._watchers[launch.number] = self.watchdogs[group]
            self.watchdogs[group].watch(ticket, launch.number)
        if self.settings.lag_s:
            self._end_of_lag.set(self._cluster.now + self.settings.lag_s)
        self.device.launch(launch, is_held=bool(self.settings.lag_s))

    def wait_for_room(self) -> Blocked:
        return Blocked(lambda: len(self.device.unfinished) < LAUNCH_QUEUE_DEPTH)

    def order(self, stream: str, launch: int) -> None:
        self.device.order(stream, launch)

    def follow(self, stream: str, other: str) -> None:
        self.device.follow(stream, other)

    def is_idle(self, stream: str | None) -> bool:
        return not self.device.backlog(stream)

    def synchronize(self, stream: str | None) -> Blocked:
        """Wait for what is queued on one stream, or on all."""
        awaited = self.device.backlog(stream)
        return Blocked(lambda: self.device.unfinished.keys().isdisjoint(awaited))

    def wait(self, group: int, launch: int, timeout_ms: int) -> Blocked:
        """Wait for one launch. As upstream does, count the time from its issue."""
        clock, work = self._cluster.clocks.waiting, self.watchdogs[group].unfinished.get(launch)
        deadline = (work.began if work else clock.now) + timeout_ms / 1000
        if launch in self.device.unfinished:
            clock.call_at(deadline, self._stir)
        return Blocked(lambda: launch not in self.device.unfinished or deadline <= clock.now)

    def is_completed(self, group: int, launch: int) -> bool:
        self.watchdogs[group].checked(launch)
        return launch not in self.device.unfinished

    def expire(self, group: int, launch: int) -> str | None:
        """Give up on a launch unless it has finished, and return the error to raise."""
        watchdog = self.watchdogs[group]
        work = watchdog.unfinished.get(launch)
        if work is None:
            return None
        work.has_expired, work.entry = True, None
        self.device.abort({launch})
        return watchdog.timeout_error(work)

    def drain(self, group: int) -> Blocked:
        return Blocked(lambda: not self.watchdogs[group].unfinished)

    def abort(self, group: int) -> None:
        launches = list(self.watchdogs[group].unfinished)
        self.watchdogs[group].unfinished.clear()
        self.device.abort(launches)

    def acknowledge(self, count: int) -> None:
        self.device.results.acknowledge(count)

    def collect(self) -> None:
        """Ask for nothing but the device's results, which come with every answer."""

    def dump(self, as_json: bool, entries: bool, frames: bool, only_active: bool) -> dict[str, Any]:
        return self.recorder.dump(as_json, entries, frames, only_active)
