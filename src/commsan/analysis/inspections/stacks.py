"""Which processes wait in communication, and which are somewhere else."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from commsan.analysis.describe import ProcessName, distinct, distinct_sites, name_processes
from commsan.analysis.hangs.observed import ObservedWait, observed_roots
from commsan.analysis.vote import minority, parties_by
from commsan.model.finding import Evidence, Fallout, Finding, Side, Site
from commsan.model.frames import Frame, sites_of
from commsan.model.inspections import StackSample
from commsan.model.snapshot import SampledThread
from commsan.model.words import counted

_HELPERS = re.compile(r"_utils/worker\.py|launcher/api\.py|resource_tracker\.py|compile_worker/")
_COMMUNICATION = re.compile(r"distributed_c10d\.py|_functional_collectives\.py|rendezvous\.py")
_NATIVE_WAIT = re.compile(r"c10d::|gloo::|nccl[A-Z]|cu(da)?(Stream|Event|Ctx|Device)Synchronize")
_BACKWARD = ("_engine_run_backward", "backward")
# With no Python frame inside it, such a line is in a native call: a handle's, or the device's.
_WAITING_LINE = re.compile(r"\.(wait|synchronize)\(")
_MESSAGES = re.compile(r"send|recv")


@dataclass(frozen=True, eq=False)
class Process:
    """One process of the job, as its latest stack shows it."""

    rank: int | None
    host: str
    stack: tuple[Frame, ...]
    call: str  # the communication that it waits in, if any
    moved: bool | None  # between its last two samples; None with only one
    origin: Evidence
    pid: int | None = None

    @property
    def sites(self) -> tuple[Site, ...]:
        return sites_of(self.stack, self.rank)


class _Sampled(NamedTuple):
    sample: StackSample
    thread: SampledThread


def processes_of(samples: Sequence[StackSample], ranks_by_pid: Mapping[int, int]) -> list[Process]:
    """Return the ranks among the processes, without launchers and data loaders' workers."""
    histories: dict[Hashable, list[_Sampled]] = defaultdict(list)
    for sample in samples:
        main = next((thread for thread in sample.threads if thread.main), None)
        if main and main.frames and not any(_HELPERS.search(each.file) for each in main.frames):
            named = (sample.host, sample.pid) if sample.pid else sample.origin.file
            key = named if sample.rank is None else sample.rank
            histories[key].append(_Sampled(sample, working_thread(sample.threads, main)))
    processes = []
    for history in histories.values():
        sample, thread = history[-1]
        rank = ranks_by_pid.get(sample.pid or 0) if sample.rank is None else sample.rank
        moved = history[-2].thread.frames != thread.frames if len(history) > 1 else None
        processes.append(
            Process(
                rank, sample.host, thread.frames, call_of(thread), moved, sample.origin, sample.pid
            )
        )
    return processes


def working_thread(threads: Sequence[SampledThread], main: SampledThread) -> SampledThread:
    """During a backward pass on a GPU, the main thread only waits for autograd's."""
    if main.frames[0].function not in _BACKWARD:
        return main
    return next((each for each in threads if each.frames and call_of(each)), main)


def call_of(thread: SampledThread) -> str:
    calls = [frame.function for frame in thread.frames if _COMMUNICATION.search(frame.file)]
    if calls:
        return calls[-1]
    innermost = thread.frames[0]
    if innermost.function == "synchronize" and "cuda/" in innermost.file:
        return "cuda.synchronize"
    if match := _WAITING_LINE.search(innermost.code):
        return f"{match[1]}()"
    return "a native wait" if any(map(_NATIVE_WAIT.search, thread.native)) else ""


def review_stacks(processes: Sequence[Process]) -> Iterator[Finding]:
    if len(processes) < 2 or 2 * sum(bool(each.moved) for each in processes) > len(processes):
        return
    wait = _wait_of(processes)
    waiting = list(wait.waiters)
    still = all(each.moved is False for each in waiting)
    if absent := observed_roots("stack", [wait]).get("absent"):
        yield absence_finding(absent, waiting, still)
    elif any(each.call for each in processes):
        yield _unexplained(parties_of(processes), still)


def _wait_of(processes: Sequence[Process]) -> ObservedWait[Process]:
    """A stack shows neither a group nor a number, so the waits count as one of the whole job."""
    waiting = [each for each in processes if each.call and not each.moved]
    elsewhere = [each for each in processes if not each.call]
    if not 0 < len(elsewhere) <= len(waiting):
        # A wait for the device looks like any other line, so a large majority is taken to wait.
        parties = parties_of(processes)
        waiting, elsewhere = parties[-1], minority(parties)
        is_pipeline = any(_MESSAGES.search(each.call) for each in processes)
        if 2 * len(elsewhere) > len(waiting) or is_pipeline:  # whose stages differ by design
            elsewhere = []
    return ObservedWait(waiting, issued=dict.fromkeys(elsewhere, 0))


def parties_of(processes: Sequence[Process]) -> list[list[Process]]:
    return parties_by(processes, lambda p: (p.call, *((site.file, site.line) for site in p.sites)))


def ranks_of(processes: Sequence[Process]) -> tuple[int, ...]:
    return tuple(sorted(each.rank for each in processes if each.rank is not None))


def name_of(processes: Sequence[Process], singular: str, plural: str) -> str:
    names = [
        ProcessName(each.rank, each.host, each.pid, f"{each.origin.file}:{each.origin.line}")
        for each in processes
    ]
    return name_processes(names, singular, plural)


def where(process: Process) -> str:
    if not process.stack:
        return "at an unknown line"
    inside = process.call or process.sites[0].function or process.stack[0].function
    return f"in {inside}"


def _side(party: Sequence[Process]) -> Side:
    return Side(
        ranks=ranks_of(party), action=where(party[0]), site=next(iter(party[0].sites), None)
    )


def absence_finding(absent: Sequence[Process], waiting: Sequence[Process], still: bool) -> Finding:
    parties = [*parties_of(absent)[::-1][:3], parties_of(waiting)[-1]]
    location, wait = where(parties[0][0]), where(parties[-1][0])
    clear = all(each.call for each in waiting) and not any(each.call for each in absent)
    return Finding(
        cause="collective.missing-rank",
        severity="error",
        certainty="likely" if still and clear else "possible",
        summary=f"{name_of(absent, 'is', 'are')} {location} "
        f"while {name_of(waiting, 'waits', 'wait')} {wait}",
        ranks=ranks_of(absent),
        hosts=distinct(each.host for each in absent if each.host),
        sites=distinct_sites(site for party in parties for site in party[0].sites),
        evidence=tuple(party[0].origin for party in parties),
        fix=(
            "Find what keeps that process at the line shown, or why it took another path.",
            *(() if still else ("Dump the stacks again: one sample cannot tell stuck from slow.",)),
        ),
        fallout=(Fallout(summary=f"waiting {wait}", ranks=ranks_of(waiting)),),
        sides=tuple(map(_side, parties)),
    )


def _unexplained(parties: list[list[Process]], still: bool) -> Finding:
    shown = parties[::-1][:4]
    others = f", and the rest in {counted(len(parties) - 1, 'other place')}" * (len(parties) > 1)
    return Finding(
        cause="timeout.unexplained",
        severity="error" if still else "warning",
        certainty="possible",
        summary=f"{name_of(shown[0], 'is', 'are')} {where(shown[0][0])}{others}: "
        "the stacks single out no rank",
        sites=distinct_sites(site for party in shown for site in party[0].sites),
        evidence=(shown[0][0].origin,),
        fix=("Add every rank's stack and Flight Recorder dump, or run the job under commsan run.",),
        sides=tuple(map(_side, shown)),
    )
