"""Everything under some paths, read once, and then explained one job at a time."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.dump_times.slowness import with_slowness
from commsan.analysis.dumps import explain_dumps
from commsan.analysis.findings import at_most_likely
from commsan.analysis.inspections.report import explain_inspections, with_pods
from commsan.analysis.logs.report import explain_logs
from commsan.analysis.verdict.action import with_action
from commsan.analysis.verdict.merge import latest_attempt, merge_reports
from commsan.analysis.verdict.observation import SourceReport
from commsan.knowledge.masking import without_secrets
from commsan.model.collector import without_collector
from commsan.model.dumped import Dumped
from commsan.model.errors import InputError
from commsan.model.finding import Finding, Gap
from commsan.model.inspections import Inspections
from commsan.model.report import Report
from commsan.model.words import listed
from commsan.readers.dumps.reader import DumpReader
from commsan.readers.inputs.sources import open_sources
from commsan.readers.inspections.reader import InspectionReader
from commsan.readers.jobs.grouping import find_jobs, folders_of, shared_folder
from commsan.readers.jobs.job import Job
from commsan.readers.jobs.outline import Outline
from commsan.readers.logs.reader import LogReader
from commsan.readers.recording.reader import Recorded, RecordingReader
from commsan.readers.source import Reader, Source, Unreadable

Progress = Callable[[int, int], None]


class _Records(NamedTuple):
    """What sources other than logs hold."""

    recorded: Recorded | None
    dumped: Dumped | None
    inspected: Inspections | None
    gaps: list[Gap]

    def time(self) -> float | None:
        if self.recorded:
            return max(node.started_ns for node in self.recorded.nodes) / 1e9
        states = self.dumped.worlds[0].ranks.values() if self.dumped else ()
        times = [op.time_ns for state in states for op in (*state.ops[-1:], *state.blocked_in)]
        return max(filter(None, times), default=0) / 1e9 or None


class _RecordReaders:
    """The readers that come before that of logs."""

    def __init__(self) -> None:
        self._readers = RecordingReader(), DumpReader(), InspectionReader()

    def reader_of(self, source: Source) -> Reader | None:
        return next((reader for reader in self._readers if reader.accepts(source)), None)

    def finish(self) -> _Records:
        gaps: list[Gap] = []
        recordings, dumps, inspections = self._readers
        return _Records(recordings.finish(gaps), dumps.finish(gaps), inspections.finish(gaps), gaps)


class Gathered:
    """`jobs` has the newest first. `eager` parts what may be one job, for a user who says not.

    A recording that seems to have been written within `live_within_s` is watched for changes.
    Clocks may differ by hours.
    """

    def __init__(
        self,
        names: list[str],
        progress: Progress | None,
        eager: bool = False,
        live_within_s: float = 86_400.0,
    ) -> None:
        self._names, self._live_within_s = names, live_within_s
        self._logs, readers = LogReader(), _RecordReaders()
        self._gaps: list[Gap] = []
        others = []
        for source in open_sources(names, self._gaps, progress):
            reader, logs_before = readers.reader_of(source), len(self._logs.outlines)
            self._gaps += _read(reader or self._logs, source)
            if len(self._logs.outlines) == logs_before:
                others.append(Outline(source.name, is_log=False, is_readable=bool(reader)))
        self._records = {frozenset(each.name for each in others): readers.finish()}
        files = [*self._logs.outlines, *others]
        self.jobs = find_jobs(files, self._logs.contents, self.time_of, eager)
        self._owners = {name: job for job in self.jobs for name in job.names}

    def name_of(self, job: Job) -> str:
        """Return the job's folder if it has one to itself, and otherwise its first file."""
        folder = shared_folder(job.core)
        if folder and self._jobs_under[folder] == 1:
            return folder.rstrip("/")
        return min(job.core, key=lambda name: not name.endswith(".out"))

    @cached_property
    def _jobs_under(self) -> Counter[str]:
        per_job = ({each for name in job.core for each in folders_of(name)} for job in self.jobs)
        return Counter(folder for folders in per_job for folder in folders)

    def report(self, job: Job, first_gaps: Sequence[Gap] = ()) -> Report:
        """Raises `InputError` if none of the job's files is readable."""
        # The analysis of dumps and recordings may leave cycles behind, which must be freed.
        with nullcontext() if job.others else without_collector():
            return self._report(job, first_gaps)

    def _report(self, job: Job, first_gaps: Sequence[Gap]) -> Report:
        recorded, dumped, inspected, later_gaps = self._records_of(job.others)
        own = [gap for gap in self._gaps if self._owners.get(gap.file, job) is job]
        gaps = [*own, *later_gaps]
        logged = self._logs.finish(gaps, job.logs)
        parts: list[SourceReport | Report] = [
            *([_conclude(recorded, self._live_within_s)] if recorded else []),
            *([explain_dumps(dumped.worlds, inspected)] if dumped else []),
            *([explain_inspections(inspected)] if inspected else []),
            *([explain_logs(logged)] if logged else []),
        ]
        if not parts:
            raise InputError(_nothing_readable(self._names, gaps))
        report = merge_reports([*parts, Report(gaps=tuple(gaps))])
        if dumped and not recorded:  # whose report has used the dumps that belong to it
            report = with_slowness(report, dumped.times, latest_attempt(parts), len(parts) == 1)
        if inspected:
            report = with_pods(report, inspected)
        report = replace(
            report,
            command="diagnose",
            findings=tuple(self._qualified(finding, job) for finding in report.findings),
            gaps=(*first_gaps, *_doubts(job), *report.gaps),
        )
        return without_secrets(with_action(report))

    def _qualified(self, finding: Finding, job: Job) -> Finding:
        """Nothing is proven by a log with lines missing, or by what may be another job's."""
        files = {each.file for each in finding.evidence}
        if job.guessed and files and files.issubset(job.guessed):
            finding = replace(finding, certainty="possible")
        finding = self._logs.places.cite(finding)
        incomplete = any(each.file in self._logs.incomplete for each in finding.evidence)
        return at_most_likely(finding) if incomplete or job.doubtful or job.guessed else finding

    def time_of(self, names: Sequence[str]) -> float | None:
        """Return when these dumps were taken or this recording began."""
        return self._records_of(names).time()

    def _records_of(self, names: Sequence[str]) -> _Records:
        """Whose files they are shows only once the logs are read, so a job's are read again."""
        wanted = frozenset(names)
        if wanted in self._records:
            return self._records[wanted]
        readers = _RecordReaders()
        holders = {name: _holder(name) for name in names}
        for source in open_sources([each for each in holders.values() if each], []):
            if source.name in wanted and (reader := readers.reader_of(source)):
                _read(reader, source)
        records = readers.finish()
        if piped := [name for name, holder in holders.items() if not holder]:
            summary = "came through a pipe with several jobs' logs, and was not used"
            records.gaps.append(Gap(file=piped[0], summary=summary, remedy="Unpack it first."))
        return records


def _read(reader: Reader, source: Source) -> list[Gap]:
    try:
        reader.read(source)
    except Unreadable as damage:
        return [Gap(file=source.name, summary=str(damage))]
    return []


def _holder(name: str) -> str:
    """Return the file itself or the archive that it is in, or nothing for a pipe."""
    while name and not os.path.exists(name):
        name = name.rpartition("/")[0]
    return name if os.path.isfile(name) else ""


def _doubts(job: Job) -> list[Gap]:
    gaps = []
    if job.doubtful:
        first, *others = dict.fromkeys(job.doubtful)
        summary = f"may be another job's than {listed(others, 2)}, but they were read as one"
        remedy = "If they are separate jobs, name one job's files, or use --each."
        gaps.append(Gap(file=first, summary=summary, remedy=remedy))
    summary = "lies beside several jobs' logs, and nothing shows that it is this job's"
    remedy = "Name only one job's files."
    return gaps + [Gap(file=name, summary=summary, remedy=remedy) for name in job.guessed]


def _conclude(recorded: Recorded, live_within_s: float) -> Report:
    """The final analysis would take the nodes of a job that still runs for lost."""
    # Only recordings need so much loaded.
    from commsan.analysis.recordings.status import has_ended
    from commsan.api.status import status_if_changing
    from commsan.supervisor.final_report import final_report

    report = status_if_changing(recorded, live_within_s)
    if report is None:
        return final_report(recorded)
    gap = Gap(
        file=str(recorded.folder),
        summary="is still being recorded, so this is what has been found so far",
        remedy="commsan status shows how the job stands.",
    )
    return report if has_ended(report) else replace(report, gaps=(gap, *report.gaps))


def _nothing_readable(names: list[str], gaps: list[Gap]) -> str:
    if not gaps:
        return f"{', '.join(names) or 'no path given'}: no log, dump or recording found"
    others = f" (and {len(gaps) - 1} more)" if len(gaps) > 1 else ""
    return f"nothing readable: {gaps[0].file} {gaps[0].summary}{others}"
