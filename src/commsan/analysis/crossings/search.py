"""Finds the crossings among the ranks of a group, and who is on each side of one."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from commsan.analysis.crossings.lines import crossed_lines
from commsan.analysis.crossings.pairs import Calls, Crossing, paired
from commsan.analysis.crossings.subjects import crossed_subjects
from commsan.analysis.grouping import grouped_by
from commsan.model.frames import path_of
from commsan.model.ops import Op
from commsan.model.python_source import ReadPython


class Track(NamedTuple):
    """Ranks whose digests say that they made the same calls, and the calls of one of them."""

    ranks: tuple[int, ...]
    calls: Calls


class Camp(NamedTuple):
    """Ranks that made the same call, and that call of one of them."""

    ranks: tuple[int, ...]
    op: Op


class Crossed(NamedTuple):
    """One fault. The smallest camp comes first."""

    crossing: Crossing
    camps: list[Camp]


def find_crossed(read: ReadPython, tracks: Sequence[Track]) -> Iterator[Crossed]:
    """Compare each track with the last, and yield the faults in the order of their calls."""
    *few, most = tracks
    found: list[tuple[Crossing, Track]] = []
    for track in few:
        pairs = paired(track.calls, most.calls)
        first = [*islice(crossed_subjects(pairs), 1)]
        found += [(each, track) for each in (*first, *_faults(crossed_lines(read, pairs)))]
    alike = grouped_by(found, lambda each: (each[0].seq, each[0].way))
    for seq, way in sorted(alike):
        crossing, odd = alike[seq, way][0][0], [track for _, track in alike[seq, way]]
        yield Crossed(crossing, _camps(crossing, odd, tracks))


def _camps(crossing: Crossing, odd: Sequence[Track], tracks: Sequence[Track]) -> list[Camp]:
    """A track that differs from the last one in some harmless way is in no camp."""

    def meaning(track: Track) -> Hashable:
        op = track.calls.get(crossing.seq)
        if op and crossing.way == "subjects":
            return op.identity and (op.identity.key, op.identity.instance)
        return op and path_of(op.frames)

    usual = [track for track in tracks if meaning(track) == meaning(tracks[-1])]
    camps = (
        Camp(tuple(sorted(r for each in alike for r in each.ranks)), alike[0].calls[crossing.seq])
        for alike in (*grouped_by(odd, meaning).values(), usual)
    )
    return sorted(camps, key=lambda camp: (len(camp.ranks), camp.ranks))


def _faults(crossings: Iterator[Crossing]) -> Iterator[Crossing]:
    """Swapped calls show in each of them, and a rank that is ahead stays so."""
    last = None
    for crossing in crossings:
        if last is None or crossing.seq > last + 1 or crossing.way == "shift":
            yield crossing
        if crossing.way == "shift":
            return
        last = crossing.seq
