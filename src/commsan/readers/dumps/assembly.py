"""From the dumps of a folder to the attempts of a job, with what is missing from each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from commsan.model.backends import traits_of
from commsan.model.dumped import Dumped, DumpTimes
from commsan.model.finding import Gap
from commsan.model.ops import OVERWRITTEN, World
from commsan.readers.dumps.attempts import Attempt, split_attempts
from commsan.readers.dumps.names import has_dump_name, ranks_in_name, series_of
from commsan.readers.dumps.ranks import RankDump, align_counters, borrow_names, identify
from commsan.readers.dumps.tracks import times_of
from commsan.readers.dumps.workers import Digested
from commsan.readers.dumps.worlds import build_world

MAX_ATTEMPTS = 16


def assemble(
    outcomes: Mapping[str, Digested], damaged: list[str], gaps: list[Gap]
) -> Dumped | None:
    owners: list[RankDump] = []
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            gaps.append(Gap(file=name, summary=outcome))
            damaged.append(name)
        elif owner := identify(name, outcome):
            owners.append(owner)
        else:
            remedy = "End its name with its global rank, as torch does."
            gaps.append(Gap(file=name, summary="is the dump of an unknown rank", remedy=remedy))
    borrow_names(owners)
    align_counters(owners)
    series = {series_of(owner.name) for owner in owners}
    unreadable = {
        rank
        for name in damaged
        if has_dump_name(name) or series_of(name) in series
        for rank in ranks_in_name(name)[:1]
    }
    worlds: list[World] = []
    times: dict[str, DumpTimes | Gap | None] = {}
    ages: Counter[str] = Counter()
    largest: Counter[str] = Counter()
    for attempt in split_attempts(owners):
        backend, count = attempt.backend or "nccl", len(attempt.dumps)
        # A restart overwrites most files. The few that it leaves are too few to diagnose.
        if 2 * count <= largest[backend] or ages[backend] >= MAX_ATTEMPTS:
            left = list(attempt.dumps.values())
            gaps.append(_about(left, "is from an earlier attempt or another job, and was not used"))
            continue
        ages[backend] += 1
        largest[backend] = max(largest[backend], count)
        lost = unreadable if ages[backend] == 1 else set()
        # Dumps cannot tell how many attempts were overwritten, so only the order means anything.
        worlds.append(_world(attempt, lost, MAX_ATTEMPTS - ages[backend], gaps))
        if ages[backend] == 1:
            times[backend] = times_of(attempt.dumps, worlds[-1])
    # Beside a device's backend, Gloo carries too little to show where the time goes.
    main = max(times, key=lambda backend: traits_of(backend).runs_ahead, default="")
    return Dumped(worlds, times[main]) if worlds else None


def _world(attempt: Attempt, unreadable: set[int], number: int, gaps: list[Gap]) -> World:
    outdated = {owner.rank for owner in attempt.outdated}
    if 2 * len(outdated) >= len(attempt.dumps):
        summary = "the dumps were taken while the job still moved, so they cannot show a hang"
        gaps.append(Gap(summary=summary, remedy="Dump every rank again once it has stopped."))
        world = build_world(attempt.dumps, unreadable, number)
        ranks = {rank: replace(state, blocked_in=()) for rank, state in world.ranks.items()}
        return replace(world, ranks=ranks)
    if outdated:
        gaps.append(_about(attempt.outdated, "was taken before the job stopped, and was not used"))
    owners = {rank: owner for rank, owner in attempt.dumps.items() if rank not in outdated}
    world = build_world(owners, unreadable | outdated, number)
    if number == MAX_ATTEMPTS - 1:
        gaps.extend(_missing_evidence(list(owners.values()), world))
    return world


def _about(owners: Sequence[RankDump], summary: str) -> Gap:
    more = f", like {len(owners) - 1:,} more" if len(owners) > 1 else ""
    return Gap(file=owners[0].name, summary=summary + more)


def _missing_evidence(owners: Sequence[RankDump], world: World) -> Iterator[Gap]:
    dumps = [owner.dump for owner in owners]
    blocked = [op for state in world.ranks.values() for op in state.blocked_in]
    if not any(dump.records or dump.status for dump in dumps):
        remedy = "Set TORCH_FR_BUFFER_SIZE=2000, and TORCH_NCCL_TRACE_BUFFER_SIZE before torch 2.8."
        yield Gap(summary="the dumps hold no operation", remedy=remedy)
    if overrun := tuple(sorted({op.rank for op in blocked if op.kind == OVERWRITTEN})):
        summary = "had already overwritten the entries of the first unfinished calls"
        yield Gap(summary=summary, ranks=overrun, remedy="Raise TORCH_FR_BUFFER_SIZE.")
    if blocked and not overrun and not any(op.frames for op in blocked):
        remedy = "Dump as pickles, with TORCH_INCLUDE_STACK_TRACE=1."
        yield Gap(summary="the dumps have no stacks, so no line can be named", remedy=remedy)
    if blocked and not overrun and all(dump.active_only and not dump.whole for dump in dumps):
        summary = "the dumps hold only unfinished calls, so earlier ones were not compared"
        yield Gap(summary=summary, remedy="Set TORCH_INCLUDE_ONLY_ACTIVE=0.")
    hooked = [d for d in dumps if d.recorder == "hook" and traits_of(d.backend).runs_ahead]
    if any(d.messaging and not d.whole and (d.unconfirmed or d.active_only) for d in hooked):
        summary = f"{hooked[0].backend} records a batch's messages as finished at once, and these "
        summary += "dumps do not go back to the first, so one that hangs may be missed"
        yield Gap(summary=summary, remedy="Use commsan run.")
    if any(dump.recorder == "gloo" for dump in dumps):
        yield Gap(summary="Gloo's dumps hold no sends or receives", remedy="Use commsan run.")
