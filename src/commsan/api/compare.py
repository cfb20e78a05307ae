"""Find where two runs first differ."""

import io
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.compare.curves.differences import setup_findings
from commsan.analysis.compare.curves.first_difference import Tolerance
from commsan.analysis.compare.curves.report import WHAT_TO_RECORD, compare_curves
from commsan.api.paths import StrPath
from commsan.knowledge.masking import without_secrets
from commsan.model.curves import LOSS, TrainingRun
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.report import Report
from commsan.model.words import listed
from commsan.readers.curves.events import NEEDS_EXTRA
from commsan.readers.curves.lines import quote
from commsan.readers.curves.reader import CurveReader
from commsan.readers.inputs.files import STDIN, find_files, shown_name
from commsan.readers.inputs.sources import open_sources
from commsan.readers.recording import stored
from commsan.readers.recording.reader import Recorded, RecordingReader, on_disk, without_empty_files
from commsan.readers.source import HEAD_BYTES, Source, Unreadable


def compare(
    a: StrPath,
    b: StrPath,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    loss: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Compare two runs, each a log, a tracker's file, a recording, a folder or an archive.

    "-" is standard input, and "export.csv#name" is one run of an export that holds several. `loss`
    is the loss's name in event files and exports, where it is not a usual one.

    Two values agree if they are within `atol + rtol * max(|x|, |y|)`; by default they must be
    equal as printed, and recorded tensors equal bit for bit. `progress` is as for `diagnose`.
    Raises `InputError` where a path is missing or there is nothing to compare.
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (math.isfinite(value) and value >= 0):
            raise InputError(f"{name} must be a number that is 0 or more, not {value}")
    given = _given(os.fspath(a)), _given(os.fspath(b))
    paths = [each.path for each in given]
    if paths == [STDIN, STDIN]:
        raise InputError("standard input can be only one of the two runs")
    for path in paths:  # so that a typo in the second is not found after a long read of the first
        if not os.path.exists(path):
            find_files([path], [])
    tolerance = Tolerance(rtol or 0.0, atol or 0.0)
    with ExitStack() as cleanup:
        first, second = (_read(each, loss, progress, cleanup) for each in given)
        if loss:
            _require_name(loss, first.logged, second.logged)
        if first.recorded and second.recorded:
            report = _compare_recorded(first, second, tolerance)
        else:
            report = _compare_logged(first, second, tolerance)
    gaps = dict.fromkeys((*report.gaps, *first.gaps, *second.gaps))
    return without_secrets(replace(report, command="compare", gaps=tuple(gaps)))


class _Given(NamedTuple):
    path: str
    run: str | None = None


def _given(text: str) -> _Given:
    """Split "export.csv#run". A path and a run's name may both hold a "#" themselves."""
    for at in [] if os.path.exists(text) else [at for at, c in enumerate(text) if c == "#"][::-1]:
        if text[:at] == STDIN or os.path.exists(text[:at]):
            return _Given(text[:at], text[at + 1 :])
    return _Given(text)


class _Run(NamedTuple):
    logged: TrainingRun
    recorded: Recorded | None
    gaps: list[Gap]


def _read(
    given: _Given, loss: str | None, progress: Callable[[int, int], None] | None, cleanup: ExitStack
) -> _Run:
    name, gaps = shown_name(given.path), list[Gap]()
    name += "" if given.run is None else shown_name(f"#{given.run}")
    curves, recordings = CurveReader(name, given.run, loss), RecordingReader()
    for source in open_sources([given.path], gaps, progress, with_events=True):
        try:
            if recordings.accepts(source):
                recordings.read(on_disk(source, cleanup))
            else:
                curves.read(source)
        except Unreadable as damage:
            gaps.append(Gap(file=source.name, summary=str(damage)))
    recorded = recordings.finish(gaps)
    logged = curves.finish(gaps)
    if recorded:
        gaps = without_empty_files(gaps)
    if recorded and not logged.series:
        logged = _saved_output(name, recorded)
    return _Run(logged, recorded, gaps)


def _saved_output(name: str, recorded: Recorded) -> TrainingRun:
    reader = CurveReader(name)
    for node in recorded.nodes:
        if kept := recorded.files(node.node).get(stored.OUTPUT_FILE):
            file = str(kept) if isinstance(kept, Path) else f"{name}/{stored.OUTPUT_FILE}"
            with suppress(OSError, Unreadable):
                text = stored.content(kept)
                reader.read(Source(file, text[:HEAD_BYTES], io.BytesIO(text)))
    return reader.finish([])


def _require_name(loss: str, *runs: TrainingRun) -> None:
    if not any(one.from_tracker and one.metric == LOSS for run in runs for one in run.series):
        names = _names_to_offer(*runs)
        raise InputError(
            f"no event file or export has a metric called {loss!r}"
            + (f"; they have {names}" if names else "")
        )


def _names_to_offer(*runs: TrainingRun) -> str:
    names = (name for run in runs for name in run.tracked_names)
    return listed(sorted(names, key=lambda name: "loss" not in name.lower()), 8)


def _why_no_curve(run: TrainingRun, gaps: list[Gap]) -> str:
    for gap in gaps:
        if gap.summary == NEEDS_EXTRA:
            return f"{gap.file} {gap.summary}"
    faults = [f" ({gap.file} {gap.summary})" for gap in gaps]
    message = f"no loss or gradient norm found in {run.name}{''.join(faults[-1:])}"
    if remedy := next((gap.remedy for gap in gaps if gap.remedy), ""):
        return f"{message}. {remedy}"
    if names := _names_to_offer(run):
        return f"{message}. It has {names}; name the loss with --loss"
    return f"{message}; {WHAT_TO_RECORD}"


def _compare_logged(a: _Run, b: _Run, tolerance: Tolerance) -> Report:
    for run, _, gaps in (a, b):
        if not run.series:
            raise InputError(_why_no_curve(run, gaps))
    report = compare_curves(a.logged, b.logged, tolerance, _quote)
    if a.recorded or b.recorded:
        name = (b if a.recorded else a).logged.name
        gap = Gap(file=name, summary="holds no recording, so only the curves were compared")
        report = replace(report, gaps=(gap, *report.gaps))
    return report


def _compare_recorded(a: _Run, b: _Run, tolerance: Tolerance) -> Report:
    # Only recordings need so much loaded.
    from commsan.analysis.compare.recordings.report import (
        Incomparable,
        compare_recordings,
        with_curves,
    )
    from commsan.analysis.compare.recordings.runs import RecordedRun, with_recorded_setup
    from commsan.readers.recording.fingerprints.log import fingerprint_fetcher

    ours, theirs = (
        RecordedRun(run.name, recorded.nodes, fingerprint_fetcher(recorded.files))
        for run, recorded, _ in (a, b)
        if recorded
    )
    logged = with_recorded_setup(a.logged, ours), with_recorded_setup(b.logged, theirs)
    report = compare_recordings(ours, theirs, tolerance)
    try:
        curves = compare_curves(*logged, tolerance, _quote)
    except InputError:
        if isinstance(report, Incomparable) and report.last_resort:
            report = report.last_resort
        if isinstance(report, Incomparable):
            raise InputError(
                f"{report.reason}, and their output has no loss curve in common; record both runs "
                "with one layout, or print a line such as `step 10 loss 2.345678` at every step"
            ) from None
        findings, _ = setup_findings(*logged)
        curves = Report(findings=tuple(findings))
    if isinstance(report, Incomparable):
        report = Report(gaps=(Gap(summary=f"only the curves were compared, as {report.reason}"),))
    return with_curves(report, curves)


def _quote(run: TrainingRun, file: str, line: int, value: float) -> str:
    """Read a line again, as keeping the text of every step would take far more than the values."""
    path = file if os.path.isfile(file) else run.name
    if run.name == shown_name(STDIN) or not (os.path.isfile(path) or os.path.isdir(path)):
        return ""
    with suppress(InputError, Unreadable):
        for source in open_sources([path], []):
            if source.name == file:
                return quote(source, line, value)
    return ""
