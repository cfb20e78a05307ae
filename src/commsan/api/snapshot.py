"""Collect evidence from a job that is running on this node."""

import contextlib
import os
import re
import secrets
import sys
import time
from pathlib import Path

import msgspec

from commsan.api.paths import StrPath
from commsan.collect.snapshot import watch
from commsan.collect.snapshot.deadline import STEP_S, Missed, within
from commsan.collect.snapshot.discovery import find_jobs
from commsan.collect.snapshot.node import Collection
from commsan.knowledge.masking import masked
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.ranks import name_ranks
from commsan.model.report import Report
from commsan.model.snapshot import FILE_NAME, Snapshot


def snapshot(out: StrPath, *, pid: int | None = None) -> Report:
    """Watch the user's ranks on this node, or those under `pid`, and save what is seen in `out`.

    The report says what was collected and what could not be. For the verdict, pass every node's
    `out` to `diagnose`. Raises `InputError` where no rank runs, or `out` cannot be written.
    """
    if sys.platform != "linux":
        raise InputError("commsan snapshot needs Linux")
    gaps: list[Gap] = []
    jobs = find_jobs(pid, gaps)
    _write(Path(out), {})
    watches = [[watch.Watch(rank) for rank in job.ranks] for job in jobs]
    watch.keep_watch([each for group in watches for each in group], watch.WATCH_S)
    collections = [Collection(job, group, gaps) for job, group in zip(jobs, watches, strict=True)]
    taken = [masked(each.snapshot) for each in collections]
    for each, content in zip(collections, taken, strict=True):
        files = {f"rank_{rank}": dump for rank, dump in each.dumps.items()}
        files[FILE_NAME] = msgspec.json.format(msgspec.json.encode(content), indent=1)
        _write(Path(out) / _folder_name(content), files)
    report = Report(
        command="snapshot",
        scope="; ".join(map(_describe, taken)),
        stages=tuple(stage for each in collections for stage in each.stages),
        gaps=tuple(dict.fromkeys(gap for each in taken for gap in each.gaps)),
        versions=taken[0].versions,
        settings=taken[0].variables,
    )
    return masked(report)


def _folder_name(taken: Snapshot) -> str:
    place = re.sub(r"[^\w.-]", "_", taken.pod or taken.host)[:100]
    when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(taken.time_s))
    return f"snapshot-{place}-{when}-{secrets.token_hex(2)}"


def _write(folder: Path, files: dict[str, bytes]) -> None:
    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise Missed("Permission denied")
        for name, content in files.items():
            # A name that diagnose passes over, in case it reads the folder meanwhile.
            partial = folder / f"._{name}"
            try:
                partial.write_bytes(content)
                partial.replace(folder / name)
            finally:
                with contextlib.suppress(OSError):
                    partial.unlink()

    try:
        within(6 * STEP_S, write)
    except Missed as missed:
        raise InputError(f"{folder}: cannot be written: {missed}") from None


def _describe(taken: Snapshot) -> str:
    ranks = [each.rank for each in taken.processes if each.rank is not None]
    pids = ", ".join(str(each.pid) for each in taken.processes)
    who = f"{name_ranks(ranks)} of {taken.world_size}" if ranks else f"processes {pids}"
    return f"{who} on {taken.pod or taken.host}"
