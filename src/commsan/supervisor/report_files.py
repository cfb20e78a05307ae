"""Writes a run's report files, and says so where it cannot."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from commsan.model.finding import Gap
from commsan.model.report import Report
from commsan.recorder.files import write_atomically
from commsan.render.formats import Format, render_report
from commsan.supervisor.nodes.run_folder import RunFolder

_FORMATS: tuple[Format, ...] = ("json", "html")


def not_written(out: Path) -> str:
    return f"no last report was written to {out}: one that is there may be an earlier run's"


def remove_reports(out: Path) -> None:
    """The run that wrote them has a copy in its own folder."""
    for format in _FORMATS:
        _remove(out / f"report.{format}")


def prepare_formats() -> None:
    """Compile the page's templates ahead, which is most of the work after the job's end."""
    for format in _FORMATS:
        with contextlib.suppress(Exception):  # the last report meets it again, and tells of it
            render_report(Report(command="run"), format)


class ReportWriter:
    """Writes the live and the final report, and remembers where the last one went."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.whereabouts = ""  # of the last report, as a sentence
        self._say = say
        self._said: set[Gap] = set()
        self._has_begun = False

    def write_live(self, report: Report, folder: RunFolder) -> None:
        places = folder.report_places()
        if not self._has_begun:
            self._has_begun = True
            # The page is written only at the end, and the earlier run's own folder has a copy.
            _remove(places[0] / "report.html")
        failures = _write(report, places, ["json"], folder.node)
        self._tell([_gap(path, error) for path, error in failures.items()])

    def write_last(self, report: Report, folder: RunFolder) -> Report:
        """Return the report, with a gap for each file that it could not be written to."""
        places, recordings = folder.report_places(), folder.path.parent
        failures = _write(report, places, _FORMATS, folder.node)
        if not failures:
            holder = recordings if recordings in places else folder.own
            self.whereabouts = f"the report and the recordings are in {holder}"
            return report
        for path in failures:
            _remove(path)
        gaps = [_gap(path, error) for path, error in failures.items()]
        self._tell(gaps)
        report = replace(report, gaps=(*gaps, *report.gaps))
        failed = {path.parent for path in _write(report, places, _FORMATS, folder.node)}
        whole = [place for place in places if place not in failed]
        if not whole:
            with contextlib.suppress(OSError):
                spare = Path(tempfile.mkdtemp(prefix="commsan-report-"))
                whole = [] if _write(report, [spare], _FORMATS, folder.node) else [spare]
        kept = f"the report is in {whole[0]}" if whole else "no whole report could be written"
        self.whereabouts = f"{kept}; the recordings are in {recordings}"
        return report

    def _tell(self, gaps: Sequence[Gap]) -> None:
        for gap in gaps:
            if gap not in self._said:
                self._said.add(gap)
                self._say(f"{gap.file} {gap.summary}")


def _write(
    report: Report, places: Sequence[Path], formats: Sequence[Format], writer: str
) -> dict[Path, OSError]:
    failures = {}
    for format in formats:
        data = render_report(report, format).encode(errors="replace") + b"\n"
        for path in (place / f"report.{format}" for place in places):
            try:
                write_atomically(path, data, writer)
            except OSError as error:
                failures[path] = error
    return failures


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _gap(path: Path, error: OSError) -> Gap:
    stale = ", and still holds an earlier report" if os.path.isfile(path) else ""
    return Gap(file=str(path), summary=f"cannot be written ({error.strerror}){stale}")
