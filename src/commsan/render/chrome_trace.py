"""A trace in the JSON form of Chrome's trace event format, as Perfetto reads it."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count, islice
from typing import Any

import msgspec

from commsan.model.trace import RankRows, Slice, Trace
from commsan.render.phrases import gap_phrase, merged_gaps
from commsan.render.plain import printable

_EVENTS_AT_ONCE = 4096

_Event = dict[str, Any]
_Clean = Callable[[str], str]


def render_trace(trace: Trace, clean: _Clean) -> Iterator[bytes]:
    """Yield the file in pieces. Every text that comes from the recording passes `clean`."""
    cleaned = lru_cache(maxsize=65536)(lambda text: printable(clean(text)))
    about = {
        "writer": "commsan trace",  # first in the file, by which `diagnose` knows to pass it over
        "shows": cleaned(trace.report.scope),
        "gaps": [cleaned(gap_phrase(gap)) for gap in merged_gaps(trace.report.gaps)],
        "began_ns": trace.began_ns,
    }
    # No two rows share a number, as no two threads of a machine do.
    threads = count(1)
    events = (event for rank in trace.ranks for event in _rank_events(rank, threads, cleaned))
    yield b'{"otherData":' + msgspec.json.encode(about) + b',"traceEvents":['
    separator = b"\n"
    while batch := list(islice(events, _EVENTS_AT_ONCE)):
        yield separator + b",\n".join(map(msgspec.json.encode, batch))
        separator = b",\n"
    yield b"\n]}\n"


def _rank_events(rank: RankRows, threads: Iterator[int], clean: _Clean) -> Iterator[_Event]:
    process = {"pid": rank.number}
    yield from _metadata("process", process, clean(rank.name), rank.number)
    for index, row in enumerate(rank.rows):
        thread = {**process, "tid": next(threads)}
        yield from _metadata("thread", thread, row.name, index)
        for each in row.slices:
            yield from _slice_events(each, thread, clean)


def _metadata(kind: str, place: _Event, name: str, index: int) -> Iterator[_Event]:
    yield {"ph": "M", "name": f"{kind}_name", **place, "args": {"name": name}}
    yield {"ph": "M", "name": f"{kind}_sort_index", **place, "args": {"sort_index": index}}


def _slice_events(each: Slice, thread: _Event, clean: _Clean) -> Iterator[_Event]:
    yield {
        "ph": "X",
        "cat": each.category,
        "name": clean(each.name),
        **thread,
        "ts": each.start,
        "dur": each.end - each.start,
        "args": {k: clean(v) if isinstance(v, str) else v for k, v in each.details.items()},
    }
    # Each end of an arrow binds to the slice that is open on its thread at that time.
    arrow = {"cat": "message", "name": "message", **thread}
    if each.sends:
        yield {"ph": "s", **arrow, "ts": each.start, "id": each.sends}
    if each.receives:
        yield {"ph": "f", **arrow, "ts": each.end - 1, "id": each.receives, "bp": "e"}
