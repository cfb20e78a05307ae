"""Puts the files' parts together into attempts, with every line's origin worked out."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache

from msgspec.structs import replace

from commsan.model.collector import without_collector
from commsan.model.logs import LineOrigin, LoggedAttempt
from commsan.readers.logs.calls import CallLines
from commsan.readers.logs.identity import Identities
from commsan.readers.logs.logfile import LogFile
from commsan.readers.logs.marks import has_ended
from commsan.readers.logs.numbering import LOG_DIR, POD_FILE, by_attempt
from commsan.readers.logs.parts import Part
from commsan.readers.logs.relaunches import LONG_OUTPUT_LINES
from commsan.readers.logs.surroundings import last_step, marks_of, stopped_at, surrounded
from commsan.readers.logs.times import TimeScale
from commsan.readers.rank_names import rank_in_path

MAX_WORLD = 500_000

_LOOPBACK = re.compile(r"(?:peer|error) \[127\.0\.[01]\.1\]|\[::1\]:\d")


def origin_of_path(name: str) -> LineOrigin:
    """Return what a file's path says of all its lines."""
    name = name.replace("\\", "/")
    if found := LOG_DIR.match(name):
        return LineOrigin(local=int(found[3]))
    if found := POD_FILE.search(name):
        return LineOrigin(pod=found[1])
    if not (rank := rank_in_path(name)):
        return LineOrigin()
    if rank.is_local:
        return LineOrigin(local=rank.number)
    return LineOrigin(rank=rank.number, assumed=True)


@without_collector()
def assemble(files: Sequence[LogFile], calls: CallLines) -> tuple[LoggedAttempt, ...]:
    scale = TimeScale(
        event.timestamp for file in files for part in file.parts for event in part.all_events()
    )
    parts = by_attempt(files, scale)
    return tuple(_attempt(number, parts[number], calls, scale) for number in sorted(parts))


@lru_cache(maxsize=64)
def _scope(name: str) -> str:
    """Return a name shared by the files of one launcher: a --log-dir tree, or .out and .err."""
    if found := LOG_DIR.match(name.replace("\\", "/")):
        return found[1]
    return re.sub(r"([._-]?(std)?(out|err)|\.log|\.txt|\.gz|\.zst)+$", "", name)


def _attempt(
    number: int, parts: list[tuple[LogFile, Part]], lines: CallLines, scale: TimeScale
) -> LoggedAttempt:
    seen = [(_scope(file.name), origin) for file, part in parts for origin in part.origins]
    misnamed = {_scope(file.name) for file, part in parts if _contradicts_name(file, part)}
    joined = [
        (_scope(file.name), start.communicator)
        for file, part in parts
        for starts in part.setup.handles.values()
        for start in starts
    ]
    size = max(part.setup.size for _, part in parts)
    if size > MAX_WORLD or any((origin.rank or 0) >= size for _, origin in seen):
        size = 0  # garbled, or only a smaller group's size was printed
    one_node = any(0 < size == part.setup.one_node for _, part in parts) or any(
        _LOOPBACK.search(event.text)
        for _, part in parts
        for event in part.all_events()
        if "[127." in event.text or "[::1]" in event.text
    )
    launched = any(file.launched for file, _ in parts)
    identities = Identities(seen, [used for _, used in joined], size, one_node, launched, misnamed)
    nodes = {pod: node for _, part in parts for pod, node in part.setup.nodes.items() if pod}

    @cache
    def resolve(scope: str, origin: LineOrigin) -> LineOrigin:
        origin = identities.resolve(scope, origin)
        if node := nodes.get(origin.pod or origin.host):
            return replace(origin, pod=origin.pod or origin.host, host=node)
        # Inside a pod, the host's name is the pod's, which is no machine to repair.
        return replace(origin, host="") if origin.pod and origin.host == origin.pod else origin

    hosts: dict[int, str] = {}
    for origin in (resolve(scope, origin) for scope, origin in seen):
        if origin.rank is not None and not hosts.get(origin.rank):
            hosts[origin.rank] = origin.host
    resolved = {used: replace(used, origin=resolve(scope, used.origin)) for scope, used in joined}
    seconds = cache(scale.seconds)  # thousands of ranks fail within the same few seconds
    events = [
        replace(
            event,
            origin=resolve(_scope(file.name), event.origin),
            attempt=number,
            time=seconds(event.timestamp),
            connected_after=event.line
            < part.setup.connected.get((event.origin.host, event.origin.pid), 0),
            **known,
        )
        for file, part in parts
        for event, known in surrounded(file, part)
    ]
    calls = [
        call
        for file, part in parts
        for call in lines.parse(file.name, part.setup.handles, part.start, part.end, resolved)
    ]
    progress = {file.name: marks_of(file, part) for file, part in parts}
    last_lines = {
        rank: line
        for file, part in parts
        for origin, line in sorted(part.last_lines.items(), key=lambda each: each[1].line)
        if (rank := resolve(_scope(file.name), origin).rank) is not None
    }
    non_finite = [
        loss
        for file, part in parts
        if (loss := file.losses.non_finite) and part.start <= loss.first.line < part.end
    ]
    return LoggedAttempt(
        number=number,
        events=tuple(events),
        facts=tuple(fact for _, part in parts for fact in part.setup.facts.values()),
        communicators=tuple(resolved.values()),
        calls=tuple(calls),
        hosts=hosts,
        size=size or None,
        progressed=any(mark.kind != "start" for marks in progress.values() for mark in marks)
        or any(min(file.lines, part.end) - part.start > LONG_OUTPUT_LINES for file, part in parts),
        has_ended=any(map(has_ended, progress.values())),
        is_server=any(m.kind in ("ready", "request") for ms in progress.values() for m in ms),
        stopped_at=stopped_at(events, scale),
        last_lines=last_lines,
        last_step=last_step(progress, scale),
        non_finite=min(non_finite, key=lambda loss: -loss.steps, default=None),
    )


def _contradicts_name(file: LogFile, part: Part) -> bool:
    """A file that is named after one rank and holds another's lines is no rank's own."""
    return file.base.assumed and any(o.rank not in (None, file.base.rank) for o in part.origins)
