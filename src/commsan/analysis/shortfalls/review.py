"""Takes out of a dry run's findings, or lowers, what may be the dry run's own doing."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from commsan.analysis.describe import distinct_sites
from commsan.analysis.dry_run.coverage import with_cuts
from commsan.analysis.findings import at_most_likely, with_note
from commsan.analysis.grouping import grouped_by
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.shortfalls import endings
from commsan.analysis.shortfalls.caught import swallowed, swallowed_shortfall
from commsan.analysis.shortfalls.choices import Choice, choices_in
from commsan.analysis.shortfalls.dependence import reached_by, taints_at
from commsan.analysis.shortfalls.endings import Excuse
from commsan.analysis.shortfalls.spread import Spread
from commsan.analysis.shortfalls.taint import Taint
from commsan.analysis.verdict.observation import Kind, Observation
from commsan.analysis.verdict.rules import OWN_FAILURE
from commsan.knowledge.shortfalls import sensitivity_of
from commsan.model import origins
from commsan.model.dry_run import Cut, DryRun
from commsan.model.finding import Finding, Gap, Site
from commsan.model.frames import USER, Frame, name_line, outside_torch, owner, user_frames
from commsan.model.ops import World
from commsan.model.recording import MadeUpRead, RankSummary, RecordedException
from commsan.model.report import Report

SIMULATED = "GPUs were simulated, so a real run may not fail here"
_OF_SIZES = ("collective.shape-mismatch", "p2p.size-mismatch")
_OF_CALLS = (Kind.MISMATCH, Kind.QUEUED_MISMATCH, Kind.CROSSED_CALLS, Kind.HANG)
_SIZES_MADE_UP = "some tensors' sizes came from made-up values"
_UNREAD = "the source is not at hand, so a made-up value may have led to this"
_KINDS_OF_RANK = 64  # whose reads differ; they are many only where each rank runs its own code


class ShortfallReview:
    """One world of a dry run."""

    def __init__(self, recorded: RecordedWorld, world: World) -> None:
        self._recorded, self._read_python = recorded, world.read_python
        self._spreads: dict[tuple[MadeUpRead, ...], Spread] = {}
        self.cuts: list[Cut] = []  # in place of errors

    def kept(self, observations: Sequence[Observation]) -> list[Observation]:
        """Effects have been folded under their causes, and so go with them."""
        reviewed = [each for each in map(self._reviewed, observations) if each]
        return sorted(reviewed, key=lambda each: not each.is_error)

    def swallowed(self) -> list[Cut]:
        return swallowed(self._recorded.ranks.values(), self._read_python)

    def sites(self) -> list[Site]:
        """Return the lines that branched on made-up values, those that matter most first."""
        best: dict[tuple[str, int], tuple[int, Choice]] = {}
        for rank, choice in self._choices:
            key = choice.frame.file, choice.frame.line
            if key not in best or (choice.call and not best[key][1].call):
                best[key] = rank, choice
        ordered = sorted(best.values(), key=lambda e: (not e[1].call, owner(e[1].frame.file)))
        return [choice.frame.site(rank, _label(choice)) for rank, choice in ordered]

    @cached_property
    def _choices(self) -> list[tuple[int, Choice]]:
        summaries = [summary for _, summary in sorted(self._recorded.ranks.items())]
        kinds = grouped_by((s for s in summaries if s.made_up), lambda s: frozenset(s.made_up))
        return [
            (alike[0].rank, choice)
            for alike in list(kinds.values())[:_KINDS_OF_RANK]
            for choice in choices_in(self._spread(alike[0]), alike[0].recent)
        ]

    def _spread(self, summary: RankSummary) -> Spread:
        if summary.made_up not in self._spreads:
            self._spreads[summary.made_up] = Spread(summary.made_up, self._read_python)
        return self._spreads[summary.made_up]

    def _reviewed(self, seen: Observation) -> Observation | None:
        finding = seen.finding
        blamed = [self._recorded.ranks[r] for r in finding.ranks if r in self._recorded.ranks]
        if blamed and (excuse := self._excuse(seen, blamed)):
            self.cuts += [excuse.cut(finding.ranks)] * seen.is_error
            return None
        if blamed and (failure := _exception_in(seen, blamed[0])):
            finding = self._doubted_exception(finding, failure, self._spread(blamed[0]))
        elif seen.kind in (Kind.CRASH, Kind.AFTERMATH) and blamed:
            finding = with_note(finding, SIMULATED)
        elif seen.kind in _OF_CALLS:
            finding = self._doubted_calls(seen)
        if seen.is_error and self._cannot_tell(finding):
            finding = at_most_likely(with_note(finding, _UNREAD))
        return replace(seen, finding=finding)

    def _cannot_tell(self, finding: Finding) -> bool:
        """Tell whether it is in a file that read made-up values, and has changed or gone since."""
        reads = (read for summary in self._involved(finding) for read in summary.made_up)
        files = {frame.file for read in reads for frame in outside_torch(read.frames)[-1:]}
        return any(s.file in files and not self._read_python(s.file) for s in finding.sites)

    def _excuse(self, seen: Observation, blamed: Sequence[RankSummary]) -> Excuse | None:
        first = blamed[0]
        if failure := _exception_in(seen, first):
            return endings.excuse_for_exception(failure, self._spread(first))
        if seen.finding.cause == "process.crash" and first.ending:
            return endings.excuse_for_crash(first.ending)
        is_missing = seen.is_error and seen.kind is Kind.HANG
        if is_missing and (excuse := swallowed_shortfall(first, self._read_python)):
            return excuse
        have_exited = all(summary.exit_code is not None for summary in blamed)
        if seen.is_error and seen.kind in (Kind.HANG, Kind.AFTERMATH) and have_exited:
            return endings.excuse_for_exit(first.exit_frames, self._spread(first))
        return None

    def _doubted_exception(
        self, finding: Finding, failure: RecordedException, spread: Spread
    ) -> Finding:
        chain = (failure, *failure.earlier)
        is_as_on_gpu = any(each.origin == origins.AS_ON_GPU for each in chain)
        notes = []
        if line := reached_by(spread, failure.frames):
            notes.append(f"the job came here by a made-up value, at {name_line(line)}")
        elif sensitivity_of(f"{failure.type}: {failure.message}") == "sizes" and spread.has_shapes:
            notes.append(_SIZES_MADE_UP)
        if not is_as_on_gpu and not is_in_own_code(failure.frames):
            notes.append(SIMULATED)
        return at_most_likely(with_note(finding, "; ".join(notes))) if notes else finding

    def _doubted_calls(self, seen: Observation) -> Finding:
        finding = seen.finding
        if line := next(self._made_up_lines(finding), None):
            where = f"{name_line(line)} depends on a made-up value"
            if seen.is_error:
                gap = Gap(summary=f"the job went wrong where {where}", remedy=endings.COMPUTE_MORE)
                self.cuts.append(Cut(gap=gap, frames=(line,)))
            doubted = with_note(finding, f"{where}, so a real run may differ")
            severity = "warning" if seen.is_error else finding.severity
            return replace(doubted, severity=severity, certainty="possible")
        spreads = (self._spread(summary) for summary in self._involved(finding))
        if finding.cause in _OF_SIZES and any(spread.has_shapes for spread in spreads):
            return at_most_likely(with_note(finding, _SIZES_MADE_UP))
        return finding

    def _made_up_lines(self, finding: Finding) -> Iterator[Frame]:
        """Yield the branch that parted the ranks, or a call that was given such a value."""
        sides = [site for side in finding.sides for site in (*side.path, side.site) if site]
        lines = {(site.file, site.line): site for site in (*finding.sites, *sides)}
        # Such a line may also hold a call, which is then not what the ranks differ by.
        calls = {(side.site.file, side.site.line) for side in finding.sides if side.site}
        if not finding.cause.endswith("dtype-mismatch") or len(calls) > 1:
            others = lines.keys() - calls
            for _, (frame, _, _, head) in self._choices:
                if (frame.file, head or frame.line) in others:
                    yield frame
        for summary in self._involved(finding):
            for site in lines.values() if summary.made_up else ():
                frame = Frame(site.file, site.line, site.function)
                used, is_setting = taints_at(self._spread(summary), frame)
                is_sized = finding.cause in _OF_SIZES and Taint.SHAPE in used
                if is_sized or (is_setting and "dtype" not in finding.cause):
                    yield frame

    def _involved(self, finding: Finding) -> list[RankSummary]:
        ranks = {*finding.ranks[:1], *(rank for side in finding.sides for rank in side.ranks[:1])}
        return [self._recorded.ranks[rank] for rank in sorted(ranks & self._recorded.ranks.keys())]


def with_shortfalls(report: Report, reviews: Sequence[ShortfallReview], final: bool) -> Report:
    """Reading all the source for branches is left to the end."""
    if not reviews:
        return report
    branches = distinct_sites(site for each in reviews for site in each.sites()) if final else ()
    known = replace(report, dry_run=DryRun(ending="running", branches=branches))
    cuts = [cut for each in reviews for cut in each.cuts]
    if final and not report.root_cause:
        cuts += [cut for each in reviews for cut in each.swallowed()]
    return with_cuts(known, cuts)


def is_in_own_code(frames: Sequence[Frame]) -> bool:
    return bool(frames) and owner(frames[0].file) == USER


def _exception_in(seen: Observation, summary: RankSummary) -> RecordedException | None:
    """Return the exception that an observation is about, if it is about one."""
    if seen.kind not in OWN_FAILURE and seen.finding.cause != "process.exception":
        return None
    lines = [(site.file, site.line) for site in seen.finding.sites[:1]]
    known = (summary.failure, *summary.handling.values(), *(h.error for h in summary.hazards))
    for failure in sorted(filter(None, known), key=lambda each: each.from_peers):
        if [(frame.file, frame.line) for frame in user_frames(failure.frames)[:1]] == lines:
            return failure
    return None


def _label(choice: Choice) -> str:
    return f"{choice.call} depends on it" if choice.call else choice.remark
