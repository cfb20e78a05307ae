"""Decides whether two sets of logs are one job's. To split a job is as bad as to merge two."""

from collections.abc import Callable, Set
from enum import IntEnum

from commsan.readers.jobs.job import Job

MINUTE, HOUR = 60, 3600
# One job's logs may be this far apart through a time zone, and a timeout on top.
DAY = 26 * HOUR


class Relation(IntEnum):
    """The closest first."""

    SAME_ID = 0
    SAME = 1
    UNSURE = 2
    APART = 3


class _Pair:
    """The questions that the rules ask. Those on ranks and errors cost a look into the logs."""

    def __init__(self, one: Job, other: Job) -> None:
        self.one, self.other = one, other
        self.is_timed = (seconds := one.seconds_from(other)) is not None
        self.seconds = seconds or 0
        self.overlaps = self.is_timed and self.seconds <= MINUTE

    def both(self, has: Callable[[Job], object]) -> bool:
        return bool(has(self.one) and has(self.other))

    def share(self, values: Callable[[Job], Set[object]]) -> bool:
        return not values(self.one).isdisjoint(values(self.other))

    def differ(self, values: Callable[[Job], Set[object]]) -> bool:
        return self.both(values) and not self.share(values)

    @property
    def are_alike(self) -> bool:
        return self.share(lambda job: job.file_shapes)

    @property
    def repeat_a_rank(self) -> bool:
        return self.share(lambda job: job.contents.ranks)

    @property
    def complement(self) -> bool:
        """Each has ranks of its own, at times that one job's nodes could show."""
        return self.seconds <= 3 * HOUR and self.differ(lambda job: job.contents.ranks)

    @property
    def both_failed(self) -> bool:
        return self.both(lambda job: job.contents.failed)


def relation(one: Job, other: Job, in_sibling_folders: bool) -> Relation:
    pair = _Pair(one, other)
    for rule in (_by_ids, _by_nodes, _by_runs, _by_numbers, _by_times):
        if (found := rule(pair)) is not None:
            return found
    if one.is_large:
        return Relation.SAME
    if pair.differ(lambda job: job.agents) and pair.repeat_a_rank:
        return Relation.APART
    if pair.are_alike and pair.repeat_a_rank and pair.both_failed:
        return Relation.APART if in_sibling_folders else Relation.UNSURE
    is_suspect = in_sibling_folders if pair.are_alike else _each_has_a_story(pair)
    if is_suspect and not (pair.complement or _are_hosts(pair)):
        return Relation.UNSURE
    return Relation.SAME


def _each_has_a_story(pair: _Pair) -> bool:
    """Return whether two logs with unrelated names each read like a whole job."""
    if pair.one.is_per_node or pair.other.is_per_node or pair.share(lambda job: job.losses):
        return False
    if pair.both(lambda job: job.losses) or pair.both(_has_both_streams):
        return True
    if pair.overlaps:
        return False
    # Errors alone are no story, as a job's other processes each report the first one's death.
    return pair.both(lambda job: job.losses or job.agents) or (
        pair.repeat_a_rank and pair.both_failed
    )


def _has_both_streams(job: Job) -> bool:
    return {".out", ".err"} <= {name[-4:] for name in job.logs}


def _by_ids(pair: _Pair) -> Relation | None:
    if not pair.share(lambda job: job.numbers):
        return Relation.APART if pair.both(lambda job: job.ids) else None
    if not pair.differ(lambda job: job.tasks):
        return Relation.SAME_ID
    # 1234_5 is task 5 of an array, or else rank 5 of job 1234.
    if pair.differ(lambda job: job.stated_ids) or pair.repeat_a_rank:
        return Relation.APART
    if pair.both(lambda job: job.is_array):
        return Relation.UNSURE if pair.overlaps and pair.complement else Relation.APART
    is_one = pair.complement or pair.share(lambda job: job.stated_ids) or pair.one.is_large
    return Relation.SAME_ID if is_one else Relation.UNSURE


def _by_nodes(pair: _Pair) -> Relation | None:
    """A run on fewer nodes leaves some files of the run before it, which only times can show."""
    if not pair.share(lambda job: job.layouts):
        return None
    if pair.seconds > 7 * DAY or (pair.seconds > DAY and pair.both_failed):
        return Relation.UNSURE
    return Relation.UNSURE if pair.seconds > MINUTE and pair.repeat_a_rank else Relation.SAME


def _by_runs(pair: _Pair) -> Relation | None:
    if pair.differ(lambda job: job.run_folders):
        return Relation.APART
    if pair.differ(lambda job: job.runs):
        if pair.repeat_a_rank or (pair.seconds > MINUTE and not pair.complement):
            return Relation.APART
        return _by_times(pair) or Relation.UNSURE
    first, second = pair.one.named_start, pair.other.named_start
    if first is None or second is None or not pair.are_alike:
        return None
    # Each node, or each rank, may put its own clock into the name.
    later = abs(first - second)
    if later <= MINUTE:
        return _by_times(pair) or (None if pair.repeat_a_rank else Relation.SAME)
    if later <= 15 * MINUTE and pair.complement:
        return Relation.SAME if pair.overlaps else Relation.UNSURE
    if pair.overlaps and not pair.repeat_a_rank:
        return Relation.UNSURE
    return Relation.APART


def _by_numbers(pair: _Pair) -> Relation | None:
    """A number in a name is a job's id or a process's."""
    if not pair.differ(lambda job: job.numbers):
        return None
    if pair.both(lambda job: job.is_schedulers):
        launched = pair.both(lambda job: job.agents) and not pair.overlaps
        return Relation.UNSURE if pair.complement and not launched else Relation.APART
    if not pair.are_alike or pair.one.is_large or pair.complement:
        return None
    if pair.repeat_a_rank or pair.seconds > HOUR:
        return Relation.APART
    return _by_times(pair) or Relation.UNSURE


def _by_times(pair: _Pair) -> Relation | None:
    """A log's first and last times may cover little of its job, so a pause alone proves little."""
    if pair.seconds <= MINUTE:
        return None
    if pair.seconds > DAY:
        quiet = pair.differ(lambda job: job.contents.ranks) and not pair.both_failed
        return Relation.UNSURE if quiet and pair.seconds < 7 * DAY else Relation.APART
    if pair.complement:
        return None
    if pair.are_alike and pair.repeat_a_rank:
        return Relation.APART
    if pair.both(lambda job: job.losses) and not _differ_by_a_zone(pair):
        return Relation.APART if pair.are_alike or pair.seconds > HOUR else Relation.UNSURE
    if pair.differ(lambda job: job.agents) and pair.repeat_a_rank:
        return Relation.APART
    return Relation.UNSURE if pair.seconds > HOUR else None


def _differ_by_a_zone(pair: _Pair) -> bool:
    first, second = (job.span[0] if job.span else 0 for job in (pair.one, pair.other))
    shift = abs(first - second)
    return HOUR / 3 < shift < 15 * HOUR and (shift + MINUTE) % (HOUR / 2) < 2 * MINUTE


def _are_hosts(pair: _Pair) -> bool:
    """Return whether the paths name hosts, or are torchrun's, with a tree for each node."""
    if pair.both(lambda job: "/attempt_" in job.logs[0]):
        return not pair.repeat_a_rank
    return any(
        host.partition(".")[0] in job.logs[0]
        for job in (pair.one, pair.other)
        for host in job.contents.hosts
    )
