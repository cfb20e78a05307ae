"""Works out global ranks and hosts from everything that one attempt's lines say of each other."""

import re
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from functools import lru_cache
from typing import TypeVar

from msgspec.structs import replace

from commsan.model.logs import LineOrigin, LoggedCommunicator

# An origin, and the file or folder that it was read from.
Seen = tuple[str, LineOrigin]
T = TypeVar("T")


class _Agreed(dict[Hashable, T | None]):
    """The one value that each key was seen with, or None where it had several."""

    def note(self, key: Hashable, value: T) -> None:
        if self.setdefault(key, value) != value:
            self[key] = None


class Identities:
    """Fills in the rank and host of a line's origin from what other lines say.

    A key that was seen with two values says nothing, as pids and local ranks repeat.
    """

    def __init__(
        self,
        seen: Sequence[Seen],
        communicators: Sequence[LoggedCommunicator],
        size: int,
        one_node: bool,
        launched: bool,
        misnamed: Container[str],
    ) -> None:
        self._misnamed = misnamed
        self._ranks: _Agreed[int] = _Agreed()
        self._hosts: _Agreed[str] = _Agreed()
        self._first_ranks: _Agreed[int] = _Agreed()
        self._one_node = one_node
        self._tasks_are_ranks = not launched
        self._tasks_confirmed = False
        self._world = _world_ranks(communicators, size)
        self._named_after_hosts = {scope for scope, o in seen if _is_named_after(scope, o.host)}
        task_pids: dict[int, set[int]] = defaultdict(set)
        for scope, origin in seen:
            self._learn(scope, origin)
            if origin.task is not None and origin.pid and origin.gpu:
                task_pids[origin.task].add(origin.pid)
        if any(len(pids) > 1 for pids in task_pids.values()):
            self._tasks_are_ranks = False
        for scope, origin in seen:
            if origin.host:
                self._learn_host(scope, self.resolve(scope, origin))

    def resolve(self, scope: str, origin: LineOrigin) -> LineOrigin:
        rank, assumed = origin.rank, origin.assumed
        if rank is None or (assumed and scope in self._misnamed):
            rank, assumed = self._rank(scope, origin)
        known = self._hosts.get
        host = (
            origin.host
            or known(("rank", rank))
            or known(("task", origin.task))
            or known(("pod", origin.pod))
            or known(("pid", scope, origin.pid))
            or known(("scope", scope))
        )
        return replace(origin, rank=rank, host=host or "", assumed=assumed)

    def _rank(self, scope: str, origin: LineOrigin) -> tuple[int | None, bool]:
        if origin.pid is not None:
            key = (origin.host, origin.pid) if origin.host else (scope, origin.task, origin.pid)
            for known in (self._ranks.get(key), self._world.get((origin.host, origin.pid))):
                if known is not None:
                    return known, False
        if origin.local is not None:
            first = self._first_ranks.get(_node(scope, origin))
            if first is not None or self._one_node:
                return (first or 0) + origin.local, False
        elif origin.task is not None and self._tasks_are_ranks:
            return origin.task, not self._tasks_confirmed
        return None, False

    def _learn(self, scope: str, origin: LineOrigin) -> None:
        rank = origin.rank if not origin.assumed else None
        if rank is None:
            rank = self._world.get((origin.host, origin.pid))
        if origin.task is not None:
            if origin.local is not None or rank not in (None, origin.task):
                self._tasks_are_ranks = False
            self._tasks_confirmed = self._tasks_confirmed or bool(rank and rank == origin.task)
        if rank is None:
            return
        if origin.pid is not None:
            self._ranks.note((origin.host, origin.pid), rank)
            self._ranks.note((scope, origin.task, origin.pid), rank)
        if origin.local is not None and rank >= origin.local:
            self._first_ranks.note(_node(scope, origin), rank - origin.local)
            self._first_ranks.note(_node(scope, replace(origin, host="")), rank - origin.local)

    def _learn_host(self, scope: str, origin: LineOrigin) -> None:
        for kind, value in (("rank", origin.rank), ("task", origin.task), ("pod", origin.pod)):
            if value not in (None, ""):
                self._hosts.note((kind, value), origin.host)
        if origin.pid is not None:
            self._hosts.note(("pid", scope, origin.pid), origin.host)
        if self._one_node or scope in self._named_after_hosts:
            self._hosts.note(("scope", scope), origin.host)


def _node(scope: str, origin: LineOrigin) -> Hashable:
    """A collector may give a host's short name where torchrun gives its whole one."""
    is_address = origin.host[:1].isdigit()
    return (
        scope,
        origin.task,
        origin.pod,
        origin.host if is_address else origin.host.partition(".")[0],
    )


@lru_cache(maxsize=64)
def _is_named_after(scope: str, host: str) -> bool:
    name, short = scope.rpartition("/")[2], host.partition(".")[0]
    return bool(
        short and short in name and re.search(rf"(?<![^\W_]){re.escape(short)}(?![^\W_])", name)
    )


def _world_ranks(
    communicators: Sequence[LoggedCommunicator], size: int
) -> dict[tuple[str, int | None], int]:
    """A rank in a communicator as large as the job is a global rank, unless two share it."""
    ranks: dict[tuple[str, int | None], int] = {}
    for communicator in communicators:
        if communicator.size == size and communicator.origin.pid is not None:
            ranks.setdefault(
                (communicator.origin.host, communicator.origin.pid), communicator.group_rank
            )
    return ranks if len(set(ranks.values())) == len(ranks) else {}
