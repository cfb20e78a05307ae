"""Finds in the ranks' full checks where their copies first differ, and why."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from commsan.analysis.recordings.replicas.digests import Compared
from commsan.analysis.recordings.replicas.records import Records
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model import copy_kinds
from commsan.model.replicas import Check, Update

Checks = dict[int, Check]  # of one moment, by rank

INITIAL, SKIPPED, STATE, GRADIENTS, WRITTEN = "initial", "skipped", "state", "gradients", "written"
LOSS_SCALE, LEARNING_RATE = "loss scale", "lr"

_PARTIES_READ = 4
# Their gradients come out of one reduction, and so stay equal after the weights have parted.
_REDUCED = (copy_kinds.DDP, copy_kinds.HOOKED_DDP, copy_kinds.DATA_PARALLEL)


class Reason(NamedTuple):
    """One of the constants above, or the name of a setting. It is empty if nothing tells."""

    name: str = ""
    values: dict[int, str] = {}  # noqa: RUF012  By rank, where there is something to show.
    step: int = 0
    is_setting: bool = False


class Divergence(NamedTuple):
    """The first check at which a set of copies differs."""

    compared: Compared
    checks: Checks
    places: list[int]  # of the parameters that differ
    last_equal: Checks | None
    reason: Reason

    @property
    def check(self) -> Check:
        return next(iter(self.checks.values()))

    @property
    def equal_step(self) -> int:
        """The step before whose update the copies were last seen equal, or 0."""
        return max((each.mark.step for each in (self.last_equal or {}).values()), default=0)

    @property
    def step(self) -> int:
        """A difference in what an update used shows only at the check after it."""
        return self.reason.step or max(each.mark.step for each in self.checks.values())


def find_divergence(
    recorded: RecordedWorld, compared: Compared, records: Records
) -> Divergence | None:
    """One rank is read for each party: the largest, and the smallest few."""
    parties = [*islice(compared.parties[:-1], _PARTIES_READ - 1), compared.parties[-1]]
    by_rank = {
        rank: {
            check.mark.moment: check
            for check in records.checks(recorded.nodes[rank], recorded.ranks[rank], compared.key)
        }
        for rank, *_ in parties
    }
    common = [
        {rank: checks[moment] for rank, checks in by_rank.items()}
        for moment in sorted(set.intersection(*map(set, by_rank.values())))
    ]
    is_presumed = compared.kind in copy_kinds.PRESUMED
    shards = _differing(common[0]) if is_presumed and common else []
    last_equal = None
    for checks in common:
        if all(check.mark.is_local for check in checks.values()):
            break
        if places := sorted(set(_differing(checks)).difference(shards)):
            reason = next(_reasons(compared.kind, checks, last_equal), Reason())
            return Divergence(compared, checks, places, last_equal, reason)
        last_equal = checks
    return None


def _differing(checks: Checks) -> list[int]:
    columns = zip(*(check.values for check in checks.values()), strict=False)
    return [n for n, values in enumerate(columns) if len({v[0] for v in values if v}) > 1]


def _reasons(kind: str, checks: Checks, before: Checks | None) -> Iterator[Reason]:
    """Yield the reasons that fit, the best first."""
    now = list(checks.values())
    if before is None:
        if now[0].mark.number == 1 and any(check.is_before_step for check in now):
            yield Reason(INITIAL)
        yield from _settings(checks, 0)
        return
    earlier = next(iter(before.values())).mark
    is_next = now[0].mark.number == earlier.number + 1 and not now[0].is_at_end
    step = max(check.mark.step for check in before.values())
    yield from _settings(before, step)
    if len({check.updates for check in now}) > 1:
        counts = {rank: f"{check.updates:,}" for rank, check in checks.items()}
        yield Reason(SKIPPED, counts, step if is_next else 0)
    elif kind == copy_kinds.REPLICATED and len({check.calls for check in now}) > 1:
        yield Reason(SKIPPED)
    for name, part in ((GRADIENTS, lambda u: u.gradients), (STATE, lambda u: u.state)):
        if _hashes_differ(before, part):
            yield Reason(name, step=step)
    if is_next and any(_updates(before)):
        yield Reason(WRITTEN)
    yield from _settings(checks, 0)
    if kind in _REDUCED and _hashes_differ(checks, lambda update: update.gradients):
        yield Reason(GRADIENTS)


def _updates(checks: Checks) -> Iterator[dict[int, Update]]:
    """Yield each optimizer's update by rank, where all of the ranks have made it."""
    for name in next(iter(checks.values())).optimizers:
        if all(name in check.optimizers for check in checks.values()):
            yield {rank: check.optimizers[name] for rank, check in checks.items()}


def _settings(checks: Checks, step: int) -> Iterator[Reason]:
    for updates in _updates(checks):
        for name in next(iter(updates.values())).settings:
            rows = (update.settings.get(name, ()) for update in updates.values())
            for values in zip(*rows, strict=False):
                if None not in values and len(set(map(repr, values))) > 1:
                    shown = dict(zip(updates, (f"{each:.8g}" for each in values), strict=True))
                    yield Reason(name, shown, step, is_setting=True)


def _hashes_differ(checks: Checks, part: Callable[[Update], tuple[str, float] | None]) -> bool:
    return any(
        len({value[0] for value in map(part, updates.values()) if value}) > 1
        for updates in _updates(checks)
    )
