"""Explain a job from its logs, dumps and recordings."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from commsan.analysis.dumps import explain_dumps
from commsan.analysis.inspections.report import explain_inspections, with_pods
from commsan.analysis.logs.report import explain_logs
from commsan.analysis.verdict.action import with_action
from commsan.analysis.verdict.merge import merge_reports
from commsan.analysis.verdict.observation import SourceReport
from commsan.api.paths import StrPath, names_of
from commsan.knowledge.masking import without_secrets
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.report import Report
from commsan.readers.config import ConfigSource, use_config
from commsan.readers.dumps.reader import DumpReader
from commsan.readers.inputs.sources import open_sources
from commsan.readers.inspections.reader import InspectionReader
from commsan.readers.logs.reader import LogReader
from commsan.readers.recording.reader import Recorded, RecordingReader
from commsan.readers.source import Reader, Unreadable


def diagnose(
    paths: StrPath | Iterable[StrPath],
    *,
    progress: Callable[[int, int], None] | None = None,
    config: ConfigSource = None,
) -> Report:
    """Explain one job from files, folders or archives; "-" is standard input.

    `progress` is called with the bytes read and the total. `config` is the file with the site's
    signatures, by default the nearest commsan.toml. Raises `InputError` where a path is missing,
    nothing is readable, or that file has a mistake.
    """
    use_config(config)
    names = names_of(paths)
    recordings, dumps = RecordingReader(), DumpReader()
    inspections, logs = InspectionReader(), LogReader()
    readers: tuple[Reader, ...] = (recordings, dumps, inspections, logs)
    gaps: list[Gap] = []
    for source in open_sources(names, gaps, progress):
        try:
            next(reader for reader in readers if reader.accepts(source)).read(source)
        except Unreadable as damage:
            gaps.append(Gap(file=source.name, summary=str(damage)))

    recorded, dumped = recordings.finish(gaps), dumps.finish(gaps)
    inspected, logged = inspections.finish(gaps), logs.finish(gaps)
    parts: list[SourceReport | Report] = [
        *([_conclude(recorded)] if recorded else []),
        *([explain_dumps(dumped, inspected)] if dumped else []),
        *([explain_inspections(inspected)] if inspected else []),
        *([explain_logs(logged)] if logged else []),
    ]
    if not parts:
        raise InputError(_nothing_readable(names, gaps))
    report = merge_reports([*parts, Report(gaps=tuple(gaps))])
    if inspected:
        report = with_pods(report, inspected)
    return without_secrets(with_action(replace(report, command="diagnose")))


def _conclude(recorded: Recorded) -> Report:
    from commsan.supervisor.final_report import final_report  # only recordings need so much loaded

    return final_report(recorded)


def _nothing_readable(names: list[str], gaps: list[Gap]) -> str:
    if not gaps:
        return f"{', '.join(names) or 'no path given'}: no log, dump or recording found"
    others = f" (and {len(gaps) - 1} more)" if len(gaps) > 1 else ""
    return f"nothing readable: {gaps[0].file} {gaps[0].summary}{others}"
