"""Traces a mismatch or a hang back to a step that some ranks skipped, or to a short shard."""

from itertools import zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.branches.routes import Branch, route_of
from commsan.analysis.branches.search import skipping_sites
from commsan.analysis.describe import distinct_sites, hosts_of
from commsan.analysis.findings import at_most_likely, names_a_branch, with_note
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.finding import Finding, Side, Site
from commsan.model.frames import USER, owner, sites_of
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.steps import SKIPS_AT_EACH_END, Epoch, Skip, StepSummary

_OUT_OF_STEP = ("collective.op-mismatch", "collective.missing-rank", "deadlock.cycle")
_SKIP_FIX = (
    "Skip a step on all ranks or on none: all_reduce the condition as a flag before you act on it. "
    "Or run the backward pass anyway, on a loss of zero."
)
_OUT_OF_MEMORY_FIX = (
    "One rank cannot drop a batch that did not fit, since the others wait for its gradients. Let "
    "the error end the job and use smaller batches, or all_reduce a flag before the backward pass."
)
_SHARD_FIX = (
    "Give every rank the same number of batches: cut the shards to one length, as "
    "DistributedSampler does, or run the loop under DDP's join()."
)


class _Lag(NamedTuple):
    """Ranks of one training loop that have run different numbers of backward passes."""

    behind: tuple[int, ...]
    ahead: tuple[int, ...]
    fewer: StepSummary  # of the first rank that is behind
    more: StepSummary

    @property
    def text(self) -> str:
        passes = self.fewer.backward_passes
        return (
            f"{name_ranks(self.behind)} ran {passes:,} backward pass{'es' * (passes != 1)} and "
            f"{name_ranks(self.ahead)} ran {self.more.backward_passes:,}"
        )


def with_uneven_steps(recorded: RecordedWorld, world: World, finding: Finding) -> Finding:
    """Reword a finding on ranks that are out of step, if their training loops show why."""
    is_about_calls = finding.cause in _OUT_OF_STEP
    lag = _lag(recorded, finding) if is_about_calls and finding.severity == "error" else None
    if lag is None or _is_only_late(world, finding, lag):
        return finding
    if _is_in_a_ranks_own_code(recorded, world, lag):
        return finding
    if lag.fewer.skipped > lag.more.skipped and (found := _skipped(world, finding, lag)):
        return found
    if epoch := _short_epoch(lag):
        return _short_shard(world, finding, lag, epoch)
    return _with_counts(world, finding, lag)


def _lag(recorded: RecordedWorld, finding: Finding) -> _Lag | None:
    steps: dict[int, StepSummary] = {}
    for rank in sorted({rank for side in finding.sides for rank in side.ranks}):
        summary = recorded.ranks.get(rank)
        if summary is None or summary.steps is None or summary.lost_records:
            return None
        steps[rank] = summary.steps
    counts = {each.backward_passes for each in steps.values()}
    # A rank that skips its first step has yet to show where its backward pass is.
    if len(counts) < 2 or len({each.backward for each in steps.values() if each.backward}) != 1:
        return None
    behind, ahead = (
        tuple(rank for rank, each in steps.items() if each.backward_passes == count)
        for count in (min(counts), max(counts))
    )
    return _Lag(behind, ahead, steps[behind[0]], steps[ahead[0]])


def _is_only_late(world: World, finding: Finding, lag: _Lag) -> bool:
    """A rank that is stuck in its own work is behind too, whatever it has skipped before."""
    if finding.cause == "collective.op-mismatch" or names_a_branch(finding):
        return False
    states = (world.ranks[rank] for rank in lag.behind)
    return not all(state.blocked_in or state.status == "exited" for state in states)


def _is_in_a_ranks_own_code(recorded: RecordedWorld, world: World, lag: _Lag) -> bool:
    """A rank that evaluates alone is behind too, and a batch that it once skipped is not why."""
    training = route_of(world.read_python, lag.more.backward).keys
    last_calls = (recorded.ranks[ranks[0]].recent[-1:] for ranks in (lag.behind, lag.ahead))
    return any(
        branch.is_on_rank and branch.admits_most() is False and branch.key not in training
        for calls in last_calls
        for op in calls
        for branch in route_of(world.read_python, op.frames).branches
    )


def _skipped(world: World, finding: Finding, lag: _Lag) -> Finding | None:
    rank, backward = lag.behind[0], lag.more.backward
    skip = _first_own_skip(lag)
    last = skip or next((each for each in reversed(lag.fewer.skips) if each.count), None)
    if last is None:
        return None
    sites = _handlers(world, last, rank) if last.is_out_of_memory else ()
    sites = sites or skipping_sites(world, backward, rank, last.reached)
    branches = route_of(world.read_python, backward).branches
    loops = {(b.place.frame.file, b.line) for b in branches if b.kind == "loop"}
    sites = tuple(site for site in sites if (site.file, site.line) not in loops)
    if not sites:
        return None  # the pass was repeated on purpose, or there is no source to tell
    seen = "ran out of memory here" if last.is_out_of_memory else "got this far"
    reached = sites_of(last.reached, rank, seen)[:1]
    unreached = sites_of(backward, lag.ahead[0], "was skipped")[:1]
    sides = (
        Side(ranks=lag.behind, action="skipped backward", site=sites[0], path=sites[:1]),
        Side(ranks=lag.ahead, action="ran backward", site=next(iter(unreached), None)),
    )
    return _reworded(
        world,
        finding,
        lag,
        summary=lag.text + (f", from step {skip.step:,}" if skip else ""),
        sites=(*sites[:3], *reached, *unreached),
        sides=sides,
        fix=_OUT_OF_MEMORY_FIX if last.is_out_of_memory else _SKIP_FIX,
        step=skip.step if skip else None,
    )


def _first_own_skip(lag: _Lag) -> Skip | None:
    """Return the first step in which the ranks that are behind gave up more than the others."""
    for place, (mine, theirs) in enumerate(zip_longest(lag.fewer.skips, lag.more.skips)):
        if mine is None or (theirs and (mine.step, mine.count) == (theirs.step, theirs.count)):
            continue
        if place >= SKIPS_AT_EACH_END and len(lag.fewer.skips) >= 2 * SKIPS_AT_EACH_END:
            return None  # the first difference may be among those that were not kept
        usual = [each.count for each in lag.more.skips if each.step <= mine.step][-1:]
        if mine.count > sum(usual):
            return mine
    return None


def _handlers(world: World, skip: Skip, rank: int) -> tuple[Site, ...]:
    """Return the innermost `except` around the line that ran out of memory."""
    catches = [b for b in route_of(world.read_python, skip.reached).branches if b.kind == "catch"]
    innermost = sorted(catches, key=lambda branch: owner(branch.place.frame.file) == USER)[-1:]
    return tuple(b.place.frame_at(b.line).site(rank, "caught here") for b in innermost)


def _short_epoch(lag: _Lag) -> tuple[Epoch, int] | None:
    """Return the first epoch that ended early, and how many batches the others have had of it."""
    theirs = {epoch.number: epoch.batches for epoch in lag.more.epochs}
    theirs[max(theirs, default=0) + 1] = lag.more.batches
    short = (each for each in lag.fewer.epochs if theirs.get(each.number, 0) > each.batches)
    return next(((each, theirs.get(each.number, 0)) for each in short), None)


def _short_shard(world: World, finding: Finding, lag: _Lag, short: tuple[Epoch, int]) -> Finding:
    epoch, longer = short
    loop = sites_of(lag.fewer.loader, lag.behind[0], "its batches ran out here")[:1]
    has_ended = any(each.number == epoch.number for each in lag.more.epochs)
    theirs = f"{longer:,}{'' if has_ended else ' or more'}"
    backward = sites_of(lag.more.backward, lag.ahead[0])[:1]
    sides = (
        Side(ranks=lag.behind, action=f"{epoch.batches:,} batches", site=next(iter(loop), None)),
        Side(ranks=lag.ahead, action=f"{theirs} batches", site=next(iter(backward), None)),
    )
    return _reworded(
        world,
        finding,
        lag,
        summary=f"{name_ranks(lag.behind, 'has', 'have')} {epoch.batches:,} batches in epoch "
        f"{epoch.number:,} and {name_ranks(lag.ahead, 'has', 'have')} {theirs}, "
        f"from step {epoch.step + 1:,}",
        sites=(*loop, *backward),
        sides=sides,
        fix=_SHARD_FIX,
        step=epoch.step + 1,
    )


def _reworded(
    world: World,
    finding: Finding,
    lag: _Lag,
    *,
    summary: str,
    sites: tuple[Site, ...],
    sides: tuple[Side, ...],
    fix: str,
    step: int | None,
) -> Finding:
    """The calls that finally disagreed become its context."""
    calls = (
        f"{name_ranks(side.ranks)}: {side.action}"
        + (f" at {side.site.file.rpartition('/')[2]}:{side.site.line}" if side.site else "")
        for side in finding.sides[:2]
    )
    when_seen = f"it came to light in step {lag.more.step:,}" if lag.more.step else "then"
    return replace(
        at_most_likely(finding),
        cause=finding.cause if finding.cause.endswith("missing-rank") else "collective.op-mismatch",
        summary=summary,
        ranks=lag.behind,
        hosts=hosts_of(world, lag.behind),
        context=(f"{when_seen} ({'; '.join(calls)})",),
        sites=distinct_sites([*sites, *(side.site for side in finding.sides)]),
        sides=sides,
        fix=(fix,),
        fallout=tuple(row for row in finding.fallout if set(row.ranks).isdisjoint(lag.behind)),
        step=step,
    )


def _with_counts(world: World, finding: Finding, lag: _Lag) -> Finding:
    """Where some ranks have left the training loop, and no record shows why, count their passes."""
    branches = route_of(world.read_python, lag.more.backward).branches
    lead = [(site.file, site.line) for site in finding.sites[:1]]
    own = [b for b in branches if (b.place.frame.file, b.line) in lead]
    if not any(branch.kind == "loop" or _skips_one_step(branch) for branch in own):
        return finding
    is_unplaced = lag.fewer.is_over and any(map(_skips_one_step, branches))
    step = None if is_unplaced else finding.step
    note = lag.text + "; the records do not show in which step they parted" * is_unplaced
    return replace(with_note(finding, note), step=step)


def _skips_one_step(branch: Branch) -> bool:
    is_users = owner(branch.place.frame.file) == USER
    return is_users and (branch.kind == "catch" or branch.keyword == "continue")
