"""From a run's states and records to a trace, and the report on what it shows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from commsan.analysis.recordings.comparison import Comparison, Fetch
from commsan.analysis.recordings.direct_calls import fetching_direct_calls, with_direct_calls
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.worlds import RecordedWorld, recorded_worlds
from commsan.analysis.trace import choice
from commsan.analysis.trace.arrows import Arrow, find_arrows
from commsan.analysis.trace.clocks import align
from commsan.analysis.trace.excerpt import Excerpt, ReadExcerpt, excerpt_of
from commsan.analysis.trace.gaps import WHAT_IS_KEPT, WHAT_STEPS_NEED, last_step, world_gaps
from commsan.analysis.trace.slices import RankPicture
from commsan.analysis.trace.unfinished import mark_unfinished
from commsan.model.errors import InputError
from commsan.model.finding import Finding, Gap
from commsan.model.ranges import Ranges
from commsan.model.ranks import name_ranks
from commsan.model.recording import NodeState
from commsan.model.report import RankSet, Report
from commsan.model.trace import RankRows, Trace
from commsan.model.words import counted


def draw_trace(
    nodes: Sequence[NodeState],
    findings: Iterable[Finding],
    read: ReadExcerpt,
    fetch: Fetch,
    steps: Ranges | None,
    ranks: Ranges | None,
) -> Trace:
    """`findings` are those of the run. Raises `InputError` where there is nothing to draw."""
    every = recorded_worlds(with_direct_calls(nodes))
    if not every:
        raise InputError("nothing to draw: no process of this run called init_process_group")
    members = choice.choose_ranks(every, ranks, findings)
    sized = zip(members, choice.shares(members, steps), strict=True)
    worlds = [
        _read_world(world, {rank: most for (_, rank), most in same}, read, fetch, steps)
        for world, same in groupby(sized, key=lambda each: each[0][0])
    ]
    align(worlds)
    for excerpts in worlds:
        _cut_together([each for each in excerpts if each.offset is not None])
    drawn = [each for excerpts in worlds for each in excerpts if not each.is_empty]
    if not drawn:
        raise InputError(_why_nothing(members, read, steps))
    labels, arrows = _labels(every), find_arrows(drawn)
    gaps = _ranks_left_out(every, members, ranks)
    for excerpts in worlds:
        gaps += world_gaps(excerpts, steps, ranks, labels[excerpts[0].world])
    report = Report(
        command="trace",
        scope=_scope(drawn, len(arrows) // 2),
        gaps=tuple(gaps),
        ranks=_hosts(drawn),
    )
    origin = min(each.start - (each.offset or 0) for each in drawn)
    return Trace(report, _rank_rows(drawn, labels, origin, arrows), origin)


def _read_world(
    world: RecordedWorld,
    most: dict[int, int],
    read: ReadExcerpt,
    fetch: Fetch,
    steps: Ranges | None,
) -> list[Excerpt]:
    """`most` has the ranks to read, and how many calls each may have."""
    # Where calls differ, the counts alone would have it that they have met.
    comparison = Comparison(fetching_direct_calls(fetch))
    comparison.update(world, 0.0, final=True)
    world.mismatched_at = comparison.mismatched_at(world)
    states, excerpts = world_of(world).ranks, []
    for rank, share in most.items():
        excerpt = excerpt_of(world, rank, read, steps, share)
        mark_unfinished(excerpt, states[rank].blocked_in if rank in states else ())
        if len(excerpt.calls) > share:
            excerpt.cut(excerpt.calls[-share].issued)
        excerpts.append(excerpt)
    return excerpts


def _cut_together(excerpts: Sequence[Excerpt]) -> None:
    """Begin all ranks at one moment, or those that begin later would seem to be idle."""
    cuts = [each.cut_at - (each.offset or 0) for each in excerpts if each.cut_at]
    for each in excerpts if cuts else ():
        if not each.is_empty and each.start < (time := max(cuts) + (each.offset or 0)):
            each.cut(time)


def _why_nothing(members: Sequence[choice.Member], read: ReadExcerpt, steps: Ranges | None) -> str:
    world, rank = max(members, key=lambda member: last_step(member[0].ranks[member[1]]))
    whole = excerpt_of(world, rank, read, None, None)
    if not steps or whole.is_empty:
        return "nothing to draw: no segment could be read; give the folder that commsan run wrote"
    start = f"nothing to draw of {steps.named('step')}"
    held = Ranges.of(each.number for each in whole.steps if each.is_step)
    if not held:
        return f"{start}: the recording has no steps. {WHAT_STEPS_NEED}"
    reason = f". {WHAT_IS_KEPT}" if steps.first < held.last else ""
    return f"{start}: the recording has {held.named('step')}{reason}"


def _ranks_left_out(
    worlds: Sequence[RecordedWorld], members: Sequence[choice.Member], ranks: Ranges | None
) -> list[Gap]:
    if ranks:
        size = max(world.size for world in worlds)
        return [Gap(summary=f"the job has no rank above {size - 1}")] * ranks.goes_past(size - 1)
    total = sum(len(world.ranks) for world in worlds)
    summary = f"only {len(members)} of {total:,} ranks are drawn"
    return [Gap(summary=summary, remedy="Choose others with --ranks.")] * (len(members) < total)


def _labels(worlds: Sequence[RecordedWorld]) -> dict[RecordedWorld, str]:
    """Return what tells each world from the others, in the order of `worlds`."""
    sizes, seen = Counter(world.attempt for world in worlds), Counter[int]()
    labels = {}
    for world in worlds:
        seen[world.attempt] += 1
        parts = [f"attempt {world.attempt}"] * (len(sizes) > 1)
        parts += [f"world {seen[world.attempt]}"] * (sizes[world.attempt] > 1)
        labels[world] = ", ".join(parts)
    return labels


def _scope(drawn: Sequence[Excerpt], messages: int) -> str:
    worlds = len({each.world for each in drawn})
    steps = Ranges.of(step.number for each in drawn for step in each.steps if step.is_step)
    unfinished = sum(len(each.unfinished) for each in drawn)
    parts = (
        name_ranks(each.summary.rank for each in drawn) + f" of {worlds} worlds" * (worlds > 1),
        steps.named("step") if steps else "",
        counted(sum(len(each.calls) for each in drawn), "call"),
        f"{unfinished:,} unfinished" if unfinished else "",
        counted(messages, "arrow") if messages else "",
    )
    return "; ".join(filter(None, parts))


def _hosts(drawn: Sequence[Excerpt]) -> tuple[RankSet, ...]:
    ranks: dict[str, set[int]] = {}
    for each in drawn:
        ranks.setdefault(each.summary.host, set()).add(each.summary.rank)
    return tuple(RankSet(ranks=(*sorted(r),), host=h, role="unknown") for h, r in ranks.items())


def _rank_rows(
    drawn: Sequence[Excerpt],
    labels: dict[RecordedWorld, str],
    origin: int,
    arrows: dict[int, Arrow],
) -> Iterator[RankRows]:
    first = 0
    for world, excerpts in groupby(drawn, key=lambda each: each.world):
        for each in excerpts:
            summary = each.summary
            name = f"rank {summary.rank}" + f" on {summary.host}" * bool(summary.host)
            notes = (labels[world], "clock not aligned" * (each.offset is None))
            name += f" ({', '.join(filter(None, notes))})" * any(notes)
            yield RankRows(first + summary.rank, name, RankPicture(each, origin, arrows).rows())
        first += world.size
