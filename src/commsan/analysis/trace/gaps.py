"""What a trace lacks, or cannot show truly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from commsan.analysis.dry_run.cuts import cuts_of
from commsan.analysis.trace.excerpt import Excerpt
from commsan.analysis.trace.steps import has_times
from commsan.model.finding import Gap
from commsan.model.ranges import Ranges
from commsan.model.recording import NodeState, RankSummary
from commsan.model.words import listed

WHAT_IS_KEPT = "A long run keeps only its first and last records, and those around a finding."
WHAT_STEPS_NEED = "Steps are counted where an optimizer steps."
_TO_CHOOSE = "Choose others with --steps, or fewer ranks with --ranks."
_TO_ALIGN = "Choose ranks and steps in which the hosts wait for each other."
_OLD_RELEASE = (
    "came from a release without times for steps and waits, so a step is drawn up to its last "
    "call, and a wait from the rank's last record"
)
_ON_THE_HOST = (
    "made calls that only queue work on a device, as on NCCL, so the times are the host's"
)

_Lack = tuple[str, str]  # a summary and a remedy


def last_step(summary: RankSummary) -> int:
    """Return the last step that a rank has begun."""
    return max(summary.steps.step if summary.steps else 0, summary.pace.step if summary.pace else 0)


def dry_run_gaps(nodes: Sequence[NodeState]) -> list[Gap]:
    if not nodes[0].dry_run:
        return []
    untimed = Gap(summary="this is a dry run, so the order of its calls holds but not their times")
    return [untimed, *(cut.gap for cut in cuts_of(nodes[0]))]


def world_gaps(
    excerpts: Sequence[Excerpt], steps: Ranges | None, ranks: Ranges | None, label: str
) -> list[Gap]:
    """`excerpts` are those of one world, which `label` names if there are several."""
    world = excerpts[0].world
    lacks: dict[_Lack, list[int]] = defaultdict(list)
    for rank in range(world.size):
        if rank not in world.ranks and (not ranks or rank in ranks):
            lacks["left no recording", "Give the folders of all nodes."].append(rank)
    for excerpt in excerpts:
        for lack in (*_lacking_records(excerpt, steps), *_caveats(excerpt)):
            lacks[lack].append(excerpt.summary.rank)
    if apart := [each.summary for each in excerpts if each.offset is None and not each.is_empty]:
        hosts = listed(each.host or "a host" for each in apart)
        summary = f"ran on {hosts}, whose clock no call ties to the others', so it is left as it is"
        lacks[summary, _TO_ALIGN] = [each.rank for each in apart]
    return [
        Gap(ranks=tuple(each), summary=f"{summary} ({label})" if label else summary, remedy=remedy)
        for (summary, remedy), each in lacks.items()
    ]


def _lacking_records(excerpt: Excerpt, steps: Ranges | None) -> Iterator[_Lack]:
    summary = excerpt.summary
    if not excerpt.has_records:
        yield "had no segment that could be read", "Give the whole folder that commsan run wrote."
        return
    if summary.broken:
        yield f"stopped recording: {summary.broken.splitlines()[-1]}", ""
    if summary.lost_records:
        yield "wrote faster than the supervisor could read, so some records were lost", ""
    last = last_step(summary)
    if steps and not last and not excerpt.steps:
        yield "recorded no steps, so --steps selects nothing there", WHAT_STEPS_NEED
        return
    held = Ranges.of(each.number for each in excerpt.steps)
    wanted = Ranges([(held.first if excerpt.cut_at and held else 1, last if held or steps else 0)])
    if missing := (wanted & steps if steps else wanted) - held:
        yield f"no longer had records of {missing.named('step')}", WHAT_IS_KEPT
    elif excerpt.breaks:
        yield 'lacked records for a while, which is marked "no records"', WHAT_IS_KEPT
    if steps and steps.goes_past(last):
        yield f"got only as far as step {last}", ""


def _caveats(excerpt: Excerpt) -> Iterator[_Lack]:
    summary, world = excerpt.summary, excerpt.world
    if excerpt.cut_at:
        yield "made too many calls for one trace, so the earlier ones are left out", _TO_CHOOSE
    if excerpt.is_empty:
        return
    if excerpt.runs_ahead:
        yield _ON_THE_HOST, "A profiler shows when the device ran them."
    if not has_times(summary) and not summary.broken:
        yield _OLD_RELEASE, ""
    if not world.nodes[summary.rank].is_finished and not (summary.ending or summary.stopped_for):
        yield "had not ended when the recording was read", ""
    for traffic in summary.unseen:
        if traffic not in summary.only_loaded:
            yield f"may also communicate through {traffic}, which is not drawn", ""
    if not all(map(world.is_counted, {c.op.group for c in excerpt.calls if c.op.is_p2p})):
        yield (
            "used a group in which not every call is counted, so arrows may join the wrong ends",
            "",
        )
