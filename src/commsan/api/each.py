"""Diagnose several paths, and the several jobs that one may hold, as separate jobs."""

from collections.abc import Callable, Iterable, Iterator

from commsan.analysis.verdict.summary import summarise
from commsan.api.evidence import Gathered, Progress
from commsan.knowledge.masking import masked
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.report import Report
from commsan.model.summary import Summary
from commsan.readers.config import Config, use_config


def diagnose_each(
    paths: Iterable[str],
    config: Config,
    prepare: Callable[[Report], Report],
    progress: Progress | None = None,
) -> Summary:
    """`prepare` suppresses and redacts. Raises `InputError` only where no job is readable."""
    use_config(config)
    names = list(dict.fromkeys(paths))
    # Whoever asks for each job of a single folder has said that it holds several.
    reports = [each for name in names for each in _verdicts(name, progress, len(names) == 1)]
    if not any(report.command for report in reports):
        others = f" (nor is any of the other {len(reports) - 1} readable)" * (len(reports) > 1)
        raise InputError(reports[0].gaps[0].summary + others)
    for report in reports:  # a host that only the last job names may be in the first one's path
        prepare(report)
    return masked(summarise([prepare(report) for report in reports]))


def _verdicts(path: str, progress: Progress | None, eager: bool) -> Iterator[Report]:
    try:
        # To watch each of the day's killed jobs would take too long.
        gathered = Gathered([path], progress, eager, live_within_s=60)
    except InputError as error:
        yield _unreadable(path, error)
        return
    for job in gathered.jobs:
        name = gathered.name_of(job) if len(gathered.jobs) > 1 else path
        try:
            yield _verdict(name, gathered.report(job))
        except InputError as error:
            yield _unreadable(name, error)


def _unreadable(path: str, error: InputError) -> Report:
    return Report(scope=path, gaps=(Gap(summary=str(error)),))


def _verdict(path: str, report: Report) -> Report:
    """Keep only what the summary needs, as there may be thousands of jobs."""
    return Report(
        command=report.command,
        scope=path,
        findings=report.findings,
        gaps=report.gaps,
        action=report.action,
        exclude=report.exclude,
    )
