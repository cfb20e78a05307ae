"""Samples the ranks again and again, for as long as it takes to tell stuck from slow."""

import contextlib
import random
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
from msgspec.structs import replace

from commsan.collect.snapshot.deadline import STEP_S, Missed, each_within
from commsan.collect.snapshot.discovery import Candidate
from commsan.collect.snapshot.spy import find_spy, take_stacks
from commsan.model.frames import Frame
from commsan.model.secrets import mask
from commsan.model.snapshot import ProcessSample, RankProcess, SampledThread, job_thread

WATCH_S = 20.0
_PAUSE_S = (0.5, 1.5)  # uneven, so as not to fall in step with a training loop
_STACKS_OF_PROGRESS = 3  # a rank that shows this many different stacks is moving
_LARGEST_SOURCE = 8 << 20


class Watch:
    """All that has been seen of one rank."""

    def __init__(self, rank: Candidate) -> None:
        self.rank = rank
        self.samples: list[ProcessSample] = []
        self.stacks: list[tuple[SampledThread, ...]] = []
        self.problem = ""  # why the latest stack could not be had
        self.has_ended = False
        self._kernel_wait = ""
        self._loader: tuple[Frame, ...] = ()

    @property
    def is_moving(self) -> bool:
        hashes = {sample.stack_hash for sample in self.samples if sample.stack_hash}
        return self.has_ended or len(hashes) >= _STACKS_OF_PROGRESS

    def sample(self, spy: str | None) -> None:
        process, stack_hash = self.rank.process, ""
        try:
            threads, stack_hash = take_stacks(spy, process.pid)
            self.stacks[1:] = [threads]
        except (Missed, OSError) as missed:
            self.problem = str(missed)
        try:
            state, wakeups = process.status(), process.num_ctx_switches().voluntary
            self.has_ended = state == psutil.STATUS_ZOMBIE or not process.is_running()
            cpu_s, io_bytes = _usage([process, *process.children(recursive=True)])
        except psutil.Error:
            self.has_ended = True
        if not self.has_ended:
            now = round(time.time(), 2)
            self.samples.append(
                ProcessSample(
                    time_s=now,
                    state=state,
                    stack_hash=stack_hash,
                    wakeups=wakeups,
                    cpu_s=cpu_s,
                    io_bytes=io_bytes,
                )
            )
            with contextlib.suppress(OSError):
                self._kernel_wait = Path(f"/proc/{process.pid}/wchan").read_text().strip("0")

    def record(self) -> RankProcess:
        return RankProcess(
            pid=self.rank.pid,
            started_s=self.rank.process.create_time(),
            rank=self.rank.rank,
            uses_nccl=self.rank.uses_nccl,
            samples=tuple(self.samples),
            stacks=tuple(self.stacks),
            loader=self._loader,
            kernel_wait=self._kernel_wait,
            has_ended=self.has_ended,
        )

    def follow_loader(self) -> None:
        """The line that holds a rank in its data loader is in one of the loader's workers."""
        if not self.stacks or not _runs(self.stacks[-1], "utils/data/dataloader.py"):
            return
        spy = find_spy()
        with contextlib.suppress(psutil.Error):
            for child in self.rank.process.children():
                with contextlib.suppress(Missed):
                    threads, _ = take_stacks(spy, child.pid)
                    if frames := _runs(threads, "utils/data/_utils/fetch.py"):
                        self._loader = frames
                        return

    def add_source_lines(self) -> None:
        """The sources are at hand here, and may not be where the snapshot is read."""
        sources: dict[str, list[bytes]] = {}

        def with_code(frame: Frame) -> Frame:
            if frame.file not in sources:
                sources[frame.file] = _source(self.rank.path(frame.file))
            line = sources[frame.file][frame.line - 1 : frame.line]
            code = mask(b"".join(line).decode(errors="replace").strip())
            return replace(frame, code=code[:200])

        self._loader = tuple(map(with_code, self._loader))
        self.stacks = [
            tuple(replace(each, frames=tuple(map(with_code, each.frames))) for each in threads)
            for threads in self.stacks
        ]


def keep_watch(watches: Sequence[Watch], seconds: float) -> None:
    """Stop early once every rank has shown that it is moving."""
    spy, end = find_spy(), 0.0
    active = list(watches)
    while True:
        outcomes = each_within(3 * STEP_S, lambda watch: watch.sample(spy), active)
        for watch, outcome in zip(list(active), outcomes, strict=True):
            if isinstance(outcome, Missed):
                watch.problem = str(outcome)
            if outcome or watch.has_ended:
                active.remove(watch)
        if 0 < end <= time.monotonic() or all(watch.is_moving for watch in active):
            return
        end = end or time.monotonic() + seconds  # from the first sample, however slow that was
        time.sleep(random.uniform(*_PAUSE_S))


def _runs(threads: Sequence[SampledThread], file: str) -> tuple[Frame, ...]:
    """Return the job's frames from the innermost out to that file's, if it is among them."""
    thread = job_thread(threads)
    frames = thread.frames if thread else ()
    depths = [depth for depth, frame in enumerate(frames, 1) if frame.file.endswith(file)]
    return frames[: max(depths, default=0)]


def _usage(family: Sequence[psutil.Process]) -> tuple[float, int]:
    cpu_s, io_bytes = 0.0, 0
    for process in family:
        # Sandboxed kernels have no I/O counters.
        with contextlib.suppress(psutil.Error, OSError, AttributeError):
            cpu_s += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            io_bytes += counters.read_chars + counters.write_chars
    return round(cpu_s, 2), io_bytes


def _source(path: Path) -> list[bytes]:
    with contextlib.suppress(OSError):
        if path.suffix == ".py" and path.is_file() and path.stat().st_size <= _LARGEST_SOURCE:
            return path.read_bytes().splitlines()
    return []
