"""All the ranks of a job. Each public method of Rank is a request that a host can make."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .flight_recorder import Call, FlightRecorder, Group
from .operations import Contents, Launch, Membership
from .settings import Settings
from .streams import Device, Fabric
from .watchdogs import Place, Watchdog, watchdog_for

_LAUNCH_QUEUE_DEPTH = 1024


class Blocked(NamedTuple):
    """The answer to a request that keeps the host waiting until one of the two holds."""

    is_over: Callable[[], bool]
    deadline: Callable[[], float] = lambda: math.inf


class Timeout(NamedTuple):
    rank: Rank
    log: list[tuple[str, str]]


@dataclass
class _Meeting:
    arrived: set[int] = field(default_factory=set)
    ends: float = math.inf


class Cluster:
    def __init__(self) -> None:
        self.now = 0.0
        self.fabric = Fabric()
        self.ranks: list[Rank] = []
        self.meetings: dict[Hashable, _Meeting] = {}

    def join(self, settings: Settings) -> Rank:
        self.ranks.append(Rank(self, settings))
        return self.ranks[-1]

    def leave(self, rank: Rank) -> None:
        """A process has ended, and its kernels with it."""
        self.ranks.remove(rank)
        rank.device.abort(set(rank.device.unfinished))
        self.note_progress()

    def note_progress(self) -> None:
        for rank in self.ranks:
            for watchdog in rank.watchdogs.values():
                for launch, work in list(watchdog.watched.items()):
                    if not work.is_finished and launch not in rank.device.unfinished:
                        watchdog.finished(launch, self.now)

    def advance(self, now: float) -> list[Timeout]:
        """Move the clock on, and run the watchdogs that are due."""
        self.now = now
        for rank in self.ranks:
            if rank.held_until <= now:
                rank.catch_up()
        return [
            Timeout(rank, watchdog.timeout_log(work, now))
            for rank in self.ranks
            for watchdog in rank.watchdogs.values()
            if watchdog.next_look <= now and (work := watchdog.look(now))
        ]

    def next_event(self) -> float:
        """Return when the clock must next be advanced."""
        looks = (watchdog.next_look for rank in self.ranks for watchdog in rank.watchdogs.values())
        return min([*looks, *(rank.held_until for rank in self.ranks)], default=math.inf)


class Rank:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster, self.settings = cluster, settings
        self.device = Device(cluster.fabric, settings.eager_bytes)
        self.recorder = FlightRecorder(settings.buffer_size)
        self.watchdogs: dict[int, Watchdog] = {}
        self.held_until = math.inf

    def catch_up(self) -> None:
        """End the device's lag behind the host."""
        self.held_until = math.inf
        self.device.release()
        self._cluster.note_progress()

    def open_group(self, group: Group) -> None:
        self.watchdogs[group.id] = watchdog_for(group, self.settings, self.recorder)

    def connect(self, group: int | None, member: Membership) -> Blocked:
        """Wait for all of a communicator's members. No watchdog times this."""
        if group is not None:
            self.recorder.describe(self.watchdogs[group].group)
        meeting = self._cluster.meetings.setdefault(member.key, _Meeting())
        meeting.arrived.add(member.rank)
        if len(meeting.arrived) == member.size:
            meeting.ends = self._cluster.now + self.settings.connect_s
            del self._cluster.meetings[member.key]
        return Blocked(lambda: False, lambda: meeting.ends)

    def note_split(self, group: int) -> None:
        self.watchdogs[group].note_split()

    def record(self, group: int, call: Call, place: Place, is_captured: bool) -> int:
        return self.watchdogs[group].record(call, place, is_captured, self._cluster.now)

    def launch(self, launch: Launch, group: int, ticket: int | None) -> bool:
        """Queue work, and tell whether there is room for more. A graph's has no ticket."""
        if ticket is not None:
            self.watchdogs[group].watch(ticket, launch.number, self._cluster.now)
        if self.settings.lag_s:
            self.held_until = min(self.held_until, self._cluster.now + self.settings.lag_s)
        self.device.launch(launch, is_held=bool(self.settings.lag_s))
        self._cluster.note_progress()
        return len(self.device.unfinished) < _LAUNCH_QUEUE_DEPTH

    def wait_for_room(self) -> Blocked:
        return Blocked(lambda: len(self.device.unfinished) < _LAUNCH_QUEUE_DEPTH)

    def order(self, stream: str, launch: int) -> None:
        self.device.order(stream, launch)

    def synchronize(self, stream: str | None) -> Blocked:
        """Wait for what is queued on one stream, or on all."""
        unfinished = self.device.unfinished
        awaited = set(unfinished) if stream is None else self.device.backlog(stream)
        return Blocked(lambda: awaited.isdisjoint(unfinished))

    def wait(self, group: int, launch: int, timeout_ms: int) -> Blocked:
        """Wait for one launch. As upstream does, count the time from its issue."""
        work = self.watchdogs[group].watched.get(launch)
        deadline = (work.began if work else self._cluster.now) + timeout_ms / 1000
        return Blocked(lambda: launch not in self.device.unfinished, lambda: deadline)

    def is_completed(self, group: int, launch: int) -> bool:
        self.watchdogs[group].checked(launch, self._cluster.now)
        return launch not in self.device.unfinished

    def expire(self, group: int, launch: int) -> str | None:
        """Give up on a launch unless it has finished, and return the error to raise."""
        watchdog = self.watchdogs[group]
        work = watchdog.watched.get(launch)
        if work is None or work.is_finished:
            return None
        work.has_expired, work.entry = True, None
        self.device.abort({launch})
        self._cluster.note_progress()
        return watchdog.timeout_error(work, self._cluster.now)

    def drain(self, group: int) -> Blocked:
        works = list(self.watchdogs[group].watched.values())
        return Blocked(lambda: all(work.is_finished for work in works))

    def abort(self, group: int) -> None:
        watched = self.watchdogs[group].watched
        launches = {launch for launch, work in watched.items() if not work.is_finished}
        for launch in launches:
            del watched[launch]
        self.device.abort(launches)
        self._cluster.note_progress()

    def collect(self) -> tuple[list[int], list[Contents]]:
        return self.device.collect()

    def dump(self, as_json: bool, entries: bool, frames: bool, only_active: bool) -> dict[str, Any]:
        return self.recorder.dump(as_json, entries, frames, only_active)
