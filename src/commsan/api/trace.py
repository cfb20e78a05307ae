"""Write a recording as a trace that Perfetto opens."""

import gzip
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import BufferedIOBase
from pathlib import Path

from msgspec.structs import replace

from commsan.analysis.trace.drawing import draw_trace
from commsan.analysis.trace.gaps import dry_run_gaps
from commsan.api.paths import StrPath, names_of
from commsan.knowledge.masking import masked
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.ranges import parse_ranges
from commsan.model.report import Report, Stage
from commsan.model.secrets import mask
from commsan.readers.inputs.sources import open_sources
from commsan.readers.recording.excerpts import read_excerpt
from commsan.readers.recording.reader import Recorded, RecordingReader, on_disk, without_empty_files
from commsan.readers.source import Unreadable
from commsan.recorder.files import replacing
from commsan.render.chrome_trace import render_trace
from commsan.render.redaction import Redactor
from commsan.supervisor.final_report import op_fetcher


def trace(
    paths: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    steps: str | int | Iterable[int] | None = None,
    ranks: str | int | Iterable[int] | None = None,
    redact: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Write what `commsan run` recorded under `paths` to `out`, in Chrome's trace event format.

    `steps` and `ranks` are numbers, or text such as "0-3,8" or "100-". A name that ends in .gz is
    compressed. `redact` replaces user names, host names, addresses and home paths in the file and
    the report. `progress` is as for `diagnose`.

    The report says what the file shows and what it lacks. Raises `InputError` where there is
    nothing to draw or `out` cannot be written, and then leaves `out` as it was.
    """
    names, target = names_of(paths), os.fspath(out)
    chosen_steps = None if steps is None else parse_ranges(steps, "steps")
    chosen_ranks = None if ranks is None else parse_ranges(ranks, "ranks")
    _check_target(target, names)
    gaps: list[Gap] = []
    with ExitStack() as cleanup:
        recorded = _read(names, gaps, progress, cleanup)
        findings = [finding for message in recorded.verdicts for finding in message.findings]
        read, fetch = partial(read_excerpt, recorded.files), op_fetcher(recorded.files)
        drawn = draw_trace(recorded.nodes, findings, read, fetch, chosen_steps, chosen_ranks)
    gaps += dry_run_gaps(recorded.nodes)
    written = Stage(name="trace", status="passed", detail=f"open {target} at ui.perfetto.dev")
    report = masked(replace(drawn.report, gaps=(*gaps, *drawn.report.gaps), stages=(written,)))
    redactor = Redactor() if redact else None
    report = redactor.redact(report) if redactor else report

    def clean(text: str) -> str:
        return redactor.redact_text(mask(text)) if redactor else mask(text)

    try:
        with _writing(Path(target)) as file:
            file.writelines(render_trace(drawn._replace(report=report), clean))
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error.strerror}") from None
    return report


def _check_target(target: str, names: list[str]) -> None:
    """Find the plain mistakes before a long read."""
    if target in ("", "-") or target.endswith("/") or os.path.isdir(target):
        raise InputError(f"{target!r} is not the name of a file; use one such as trace.json")
    if not os.path.isdir(os.path.dirname(target) or "."):
        raise InputError(f"{target}: cannot be written: its folder does not exist")
    if os.path.realpath(target) in map(os.path.realpath, names):
        raise InputError(f"{target} is the recording itself; name another file to write")


def _read(
    names: list[str],
    gaps: list[Gap],
    progress: Callable[[int, int], None] | None,
    cleanup: ExitStack,
) -> Recorded:
    reader, found = RecordingReader(), list[Gap]()
    for source in open_sources(names, found, progress):
        try:
            if reader.accepts(source):
                reader.read(on_disk(source, cleanup))
        except Unreadable as damage:
            found.append(Gap(file=source.name, summary=str(damage)))
    gaps += without_empty_files(found)
    if recorded := reader.finish(gaps):
        return recorded
    reason = f"{gaps[0].file} {gaps[0].summary}" if gaps else "a trace needs one from commsan run"
    raise InputError(f"{', '.join(names) or 'no path given'}: no recording found; {reason}")


@contextmanager
def _writing(target: Path) -> Iterator[BufferedIOBase]:
    with ExitStack() as stack:
        path = target
        if target.is_file() or not target.exists():  # a pipe or a device must not be replaced
            path = stack.enter_context(replacing(target.resolve(), os.urandom(4).hex()))
        file: BufferedIOBase = stack.enter_context(path.open("wb"))
        if target.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        yield file
