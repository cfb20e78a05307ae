"""Tells a job that came to its end from one that caught its own failure and exited with 0."""

import ast
from collections.abc import Iterable, Iterator

from commsan.analysis.branches.places import Place, block, dotted, places_of
from commsan.analysis.grouping import grouped_by
from commsan.analysis.recordings.worlds import has_failed, is_victim
from commsan.analysis.shortfalls.endings import Excuse, excuse_for_exception
from commsan.analysis.shortfalls.spread import Spread
from commsan.model.dry_run import Cut
from commsan.model.frames import Frame, name_line
from commsan.model.python_source import ReadPython
from commsan.model.recording import Caught, RankSummary

_EVERYTHING = ("Exception", "BaseException")
_LET_IT_THROUGH = (
    "What would have followed was not checked. Let the error through, to see whose it is."
)


def swallowed(ranks: Iterable[RankSummary], read_python: ReadPython) -> list[Cut]:
    """Return a cut for each error that ended the `try` in which a rank made its last call."""
    excused = [
        (summary.rank, excuse)
        for summary in ranks
        if summary.ending and not (summary.exit_code or has_failed(summary) or is_victim(summary))
        if (
            excuse := swallowed_shortfall(summary, read_python)
            or _not_recovered(summary, read_python)
        )
    ]
    alike = grouped_by(excused, lambda each: each[1].lack)
    return [same[0][1].cut(sorted({rank for rank, _ in same})) for same in alike.values()]


def swallowed_shortfall(summary: RankSummary, read_python: ReadPython) -> Excuse | None:
    """Return what the dry run lacked, if that ended the `try` of a rank's last call."""
    spread = Spread(summary.made_up, read_python)
    errors = (caught.error for caught, _ in _handled(summary, read_python))
    return next(filter(None, (excuse_for_exception(error, spread) for error in errors)), None)


def _not_recovered(summary: RankSummary, read_python: ReadPython) -> Excuse | None:
    for caught, handler in _handled(summary, read_python):
        if summary.recent[-1].index <= caught.position:
            error = caught.error
            quote = f"{error.type}: {error.message}".partition("\n")[0]
            lack = f"{name_line(handler)} caught an error, and no call came after it"
            return Excuse(error.frames, lack, _LET_IT_THROUGH, quote)
    return None


def _handled(summary: RankSummary, read_python: ReadPython) -> Iterator[tuple[Caught, Frame]]:
    for caught in summary.caught if summary.recent else ():
        for place in filter(None, places_of(read_python, caught.error.frames)[:1]):
            if handler := _catch_all_around(place, summary.recent[-1].frames):
                yield caught, handler


def _catch_all_around(place: Place, call: Iterable[Frame]) -> Frame | None:
    """Return the handler of everything that a place lies under, if the call's stack does too."""
    own = place.frame.file, place.frame.function
    lines = [frame.line for frame in call if (frame.file, frame.function) == own]
    steps = reversed(list(zip(place.path, place.path[1:], strict=False)))
    tries = (
        node for node, child in steps if block(node, "handlers") and child in block(node, "body")
    )
    if not isinstance(nearest := next(tries, None), ast.Try):
        return None
    if not any(nearest.lineno <= line < nearest.handlers[0].lineno for line in lines):
        return None
    broad = (h for h in nearest.handlers if h.type is None or dotted(h.type) in _EVERYTHING)
    return next((place.frame_at(handler.lineno) for handler in broad), None)
