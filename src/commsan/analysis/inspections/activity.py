"""What each rank did while snapshots watched it, and which snapshots belong together."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

from commsan.analysis.grouping import grouped_by
from commsan.analysis.inspections.stacks import Process, call_of, working_thread
from commsan.model.finding import Evidence
from commsan.model.inspections import StoredSnapshot
from commsan.model.snapshot import ProcessSample, RankProcess, job_thread

STUCK_S = 15.0

_CLOCK_SKEW_S = 5.0
_ONE_ROUND_S = 600.0  # nodes may be visited in turn
_BUSY_CORES = 0.2
_BUSY_BYTES_PER_S = 100_000
_MOVING_LINES = 4  # a loop that only polls has fewer lines than this
_STOPPED_SAMPLES = 5  # a process is stopped if this many last samples all show it so
_POLLS = re.compile(r"init_process_group|new_group|rendezvous|store")
_STOPPED = ("stopped", "tracing-stop")


@dataclass(frozen=True, eq=False)
class RankActivity:
    """What one rank did while snapshots sampled it."""

    process: Process
    record: RankProcess  # the latest
    watched_s: float
    still_s: float  # for how long, up to the last sample, it has got no further
    is_stopped: bool
    is_busy: bool  # it computes, reads or writes
    is_moving: bool  # its code goes from line to line

    @property
    def waits(self) -> bool:
        return bool(self.process.call) and self.still_s >= STUCK_S

    @property
    def is_idle(self) -> bool:
        """Return whether it is known to do nothing, outside communication."""
        if self.is_stopped:
            return True
        seen = bool(self.process.stack) and self.watched_s >= STUCK_S and not self.record.has_ended
        return seen and not (self.process.call or self.is_busy or self.is_moving)


@dataclass(frozen=True)
class JobActivity:
    """The latest attempt of one job, from the snapshots of all its nodes."""

    snapshots: tuple[StoredSnapshot, ...]  # in order of time
    ranks: tuple[RankActivity, ...]
    gone: dict[int, str]  # with their hosts
    unseen: tuple[int, ...]  # in no snapshot

    @property
    def is_seen_whole(self) -> bool:
        return not self.unseen and all(each.process.stack for each in self.ranks)


class _Visit(NamedTuple):
    stored: StoredSnapshot
    record: RankProcess


def current_jobs(snapshots: Sequence[StoredSnapshot]) -> list[JobActivity]:
    """Return the newest snapshot's job, and those that ran beside it. The rest are history."""
    ordered = sorted(snapshots, key=lambda each: each.content.time_s)
    newest = ordered[-1].content
    by_job = grouped_by(ordered, lambda each: each.content.job)
    since = max(_latest_start(ordered[-1:]), newest.time_s - _ONE_ROUND_S)
    current = [
        each for each in by_job.values() if each[-1].content.time_s >= min(since, newest.time_s)
    ]
    return [_job(each) for each in sorted(current, key=lambda job: -job[-1].content.time_s)]


def _latest_start(snapshots: Sequence[StoredSnapshot]) -> float:
    starts = (record.started_s for each in snapshots for record in each.content.processes)
    return max(starts, default=0) - _CLOCK_SKEW_S


def _job(snapshots: Sequence[StoredSnapshot]) -> JobActivity:
    """A snapshot from before the latest ranks started is of an earlier attempt."""
    since = min(_latest_start(snapshots), snapshots[-1].content.time_s)
    snapshots = [each for each in snapshots if each.content.time_s >= since]
    histories: dict[Hashable, list[_Visit]] = defaultdict(list)
    gone: dict[int, str] = {}
    for stored in snapshots:
        taken = stored.content
        for record in taken.processes:
            key = (taken.pod, taken.host, record.pid) if record.rank is None else record.rank
            histories[key] = [each for each in histories[key] if each.record.pid == record.pid]
            histories[key].append(_Visit(stored, record))
            gone.pop(-1 if record.rank is None else record.rank, None)
        for rank in taken.gone:
            histories.pop(rank, None)
            gone[rank] = taken.host
    size = snapshots[-1].content.world_size or 0
    return JobActivity(
        snapshots=tuple(snapshots),
        ranks=tuple(map(_activity, histories.values())),
        gone=gone,
        unseen=tuple(rank for rank in range(size) if rank not in histories and rank not in gone),
    )


def _activity(history: Sequence[_Visit]) -> RankActivity:
    stored, record = history[-1]
    samples = [sample for _, each in history for sample in each.samples]
    latest = record.samples
    is_stopped = len(latest) > 1 and all(
        sample.state in _STOPPED for sample in latest[-_STOPPED_SAMPLES:]
    )
    is_stopped = is_stopped and not record.has_ended and _span(latest) >= STUCK_S
    is_busy = _is_busy(latest)
    thread = job_thread(record.stacks[-1]) if record.stacks else None
    thread = working_thread(record.stacks[-1], thread) if thread and thread.frames else None
    call = call_of(thread) if thread and not is_stopped else ""
    if thread and not call and not is_stopped and (record.uses_nccl or not is_busy):
        call = "backward" if thread.frames[0].function == "_engine_run_backward" else ""
    # On Gloo a waiting thread sleeps, so each time that it wakes, a call has finished.
    sleeps = not record.uses_nccl and not _POLLS.search(call)
    still_s = 0.0 if record.has_ended else _still_s(samples, sleeps)
    moved = False if still_s >= STUCK_S else True if _span(samples) >= STUCK_S else None
    hashes = [sample.stack_hash for sample in latest if sample.stack_hash]
    is_moving = len(set(hashes)) >= min(_MOVING_LINES, max(len(hashes), 2))
    state = latest[-1].state if latest else "gone"
    waits_in = f" in {record.kernel_wait}" if record.kernel_wait else ""
    origin = Evidence(
        file=stored.file,
        text=f"process {record.pid} on {stored.content.host}: {state}{waits_in}",
        rank=record.rank,
    )
    frames = (*record.loader, *thread.frames) if thread else ()
    process = Process(record.rank, stored.content.host, frames, call, moved, origin, record.pid)
    # A watch that was cut short saw every rank make progress.
    is_moving = is_moving or (_span(latest) < STUCK_S and still_s < _span(latest))
    return RankActivity(process, record, _span(latest), still_s, is_stopped, is_busy, is_moving)


def _span(samples: Sequence[ProcessSample]) -> float:
    return samples[-1].time_s - samples[0].time_s if samples else 0.0


def _still_s(samples: Sequence[ProcessSample], sleeps: bool) -> float:
    if not samples or not samples[-1].stack_hash:
        return 0.0
    last = samples[-1]

    def is_same(sample: ProcessSample) -> bool:
        return sample.stack_hash == last.stack_hash and not (
            sleeps and sample.wakeups != last.wakeups
        )

    return last.time_s - list(takewhile(is_same, reversed(samples)))[-1].time_s


def is_running(samples: Sequence[ProcessSample]) -> bool:
    return 2 * sum(sample.state == "running" for sample in samples) > len(samples)


def _is_busy(samples: Sequence[ProcessSample]) -> bool:
    """On a crowded machine a busy process gets little time, but is always ready to run."""
    seconds = max(_span(samples), 1.0)
    steps = list(pairwise(samples))
    cpu_s = sum(max(after.cpu_s - before.cpu_s, 0) for before, after in steps)
    moved_bytes = sum(max(after.io_bytes - before.io_bytes, 0) for before, after in steps)
    return (
        cpu_s > _BUSY_CORES * seconds
        or moved_bytes > _BUSY_BYTES_PER_S * seconds
        or is_running(samples)
    )
