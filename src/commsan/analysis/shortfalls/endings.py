"""Whether the dry run, and not the job, is why a process raised, exited or crashed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from commsan.analysis.describe import shortened
from commsan.analysis.grouping import grouped_by
from commsan.analysis.recordings.failures import own_exception
from commsan.analysis.recordings.worlds import has_failed, is_victim
from commsan.analysis.shortfalls.dependence import failed_by, passes_sizes
from commsan.analysis.shortfalls.spread import Spread
from commsan.knowledge.shortfalls import sensitivity_of, shortfall_for
from commsan.model import origins
from commsan.model.dry_run import Cut
from commsan.model.finding import Gap
from commsan.model.frames import FRAMEWORK, Frame, is_in_simulation, name_line, owner, user_frames
from commsan.model.python_source import ReadPython, as_of
from commsan.model.ranks import name_ranks
from commsan.model.recording import Ending, RankSummary, RecordedException

COMPUTE_MORE = "Raise --real-limit until that value is really computed, or try a smaller model."
_REPORT_IT = "Please report this as a bug in commsan, with the job's output."
_INSTALL = "Install or build that module, or choose an implementation without it for the dry run."
_BY_ORIGIN = {
    origins.FAILED: "the simulation itself failed",
    origins.INCOMPLETE: "one of the dry run's stand-ins lacks what the job used",
}


class Excuse(NamedTuple):
    """Why an ending is not the job's fault."""

    frames: tuple[Frame, ...]
    lack: str
    remedy: str
    error: str = ""

    def cut(self, ranks: Sequence[int]) -> Cut:
        own = [frame for frame in user_frames(self.frames)[:1] if owner(frame.file) <= FRAMEWORK]
        where = f" at {name_line(own[0])}" if own else ""
        summary = f"{name_ranks(ranks) if ranks else 'the job'} stopped{where}, as {self.lack}"
        quote = f" ({shortened(self.error)})" if self.error else ""
        gap = Gap(summary=summary + quote, remedy=self.remedy)
        return Cut(gap=gap, ranks=tuple(ranks), frames=self.frames if own else ())


class Excuses:
    """Judges each rank's end once, as it is published, while its source is still what it ran."""

    def __init__(self, read_python: ReadPython) -> None:
        self._read_python = read_python
        self._known: dict[str, Excuse | None] = {}  # by recording

    def cuts(self, ranks: Iterable[RankSummary]) -> list[Cut]:
        excused = [(s.rank, e) for s in ranks if _has_ended_badly(s) and (e := self._of(s))]
        alike = grouped_by(excused, lambda each: (each[1].lack, *user_frames(each[1].frames)[:1]))
        return [same[0][1].cut(sorted({rank for rank, _ in same})) for same in alike.values()]

    def _of(self, summary: RankSummary) -> Excuse | None:
        if summary.recording not in self._known:
            spread = Spread(summary.made_up, as_of(self._read_python, summary.began_ns))
            if failure := own_exception(summary):
                found = excuse_for_exception(failure, spread)
            elif summary.exit_code:
                found = excuse_for_exit(summary.exit_frames, spread)
            else:
                found = excuse_for_crash(summary.ending) if summary.ending else None
            self._known[summary.recording] = found
        return self._known[summary.recording]


def _has_ended_badly(summary: RankSummary) -> bool:
    """A job may catch SystemExit, so an exit counts only once the process has gone."""
    has_exited = bool(summary.exit_code and summary.ending) and not is_victim(summary)
    return has_exited or has_failed(summary)


def excuse_for_exception(failure: RecordedException, spread: Spread) -> Excuse | None:
    """The job may have raised its own exception in place of one that was the dry run's."""
    for each in (failure, *failure.earlier):
        if each.origin == origins.AS_ON_GPU:
            return _for_sizes(each, spread)
        if excuse := _for_one(each, spread):
            is_located = any(owner(frame.file) <= FRAMEWORK for frame in each.frames)
            return excuse if is_located else excuse._replace(frames=failure.frames)
    return None


def _for_sizes(failure: RecordedException, spread: Spread) -> Excuse | None:
    """NCCL would refuse these splits too, but a real run may never come by them."""
    text = f"{failure.type}: {failure.message}".partition("\n")[0]
    line = sensitivity_of(text) == "sizes" and passes_sizes(spread, failure.frames)
    return (
        Excuse(failure.frames, _made_up(line, failure.frames), COMPUTE_MORE, text) if line else None
    )


def _for_one(failure: RecordedException, spread: Spread) -> Excuse | None:
    text = ": ".join(filter(None, [failure.type, failure.message.strip()]))
    frames, quote = failure.frames, text.partition("\n")[0]
    if failure.origin == origins.UNBOUND:
        return Excuse(frames, "it uses a module that could not be imported here", _INSTALL, quote)
    if failure.origin != origins.INCOMPLETE and (found := shortfall_for(text, frames)):
        entry, lack = found
        return Excuse(frames, lack, entry.remedy, "" if lack != entry.lack else quote)
    if failure.origin in _BY_ORIGIN and not failure.from_peers:
        return Excuse(frames, _BY_ORIGIN[failure.origin], _REPORT_IT, quote)
    if line := failed_by(spread, frames, sensitivity_of(text)):
        return Excuse(frames, _made_up(line, frames), COMPUTE_MORE, quote)
    return None


def excuse_for_exit(frames: tuple[Frame, ...], spread: Spread) -> Excuse | None:
    """A job that gives up may say why in the call: `sys.exit("CUDA is not available")`."""
    if line := failed_by(spread, frames, "nothing"):
        return Excuse(frames, _made_up(line, frames), COMPUTE_MORE)
    code = frames[0].code if frames else ""
    if found := shortfall_for(code):
        return Excuse(frames, found[1], found[0].remedy, code)
    return None


def excuse_for_crash(ending: Ending) -> Excuse | None:
    if ending.at_shutdown:
        lack = "it crashed while Python shut down, with the simulation loaded"
        return Excuse((), lack, _REPORT_IT, ending.detail)
    if ending.how == "crashed" and ending.frames and is_in_simulation(ending.frames[0].file):
        return Excuse(ending.frames, "it crashed inside the simulation", _REPORT_IT, ending.detail)
    return None


def _made_up(line: Frame, frames: Sequence[Frame]) -> str:
    is_same = [line] == user_frames(frames)[:1]
    return f"{'that line' if is_same else name_line(line)} depends on a made-up value"
