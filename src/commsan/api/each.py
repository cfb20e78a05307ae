"""Diagnose several paths as separate jobs."""

from collections.abc import Callable, Iterable

from commsan.analysis.verdict.summary import summarise
from commsan.api.diagnose import diagnose
from commsan.knowledge.masking import masked
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.report import Report
from commsan.model.summary import Summary
from commsan.readers.config import Config


def diagnose_each(
    paths: Iterable[str],
    config: Config,
    prepare: Callable[[Report], Report],
    progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """`prepare` suppresses and redacts. Raises `InputError` only where no job is readable."""
    reports = [_verdict(path, config, progress) for path in dict.fromkeys(paths)]
    if not any(report.command for report in reports):
        others = f" (nor is any of the other {len(reports) - 1} readable)" * (len(reports) > 1)
        raise InputError(reports[0].gaps[0].summary + others)
    for report in reports:  # a host that only the last job names may be in the first one's path
        prepare(report)
    return masked(summarise([prepare(report) for report in reports]))


def _verdict(path: str, config: Config, progress: Callable[[int, int], None] | None) -> Report:
    """Keep only what the summary needs, as there may be thousands of jobs."""
    try:
        report = diagnose(path, progress=progress, config=config)
    except InputError as error:
        return Report(scope=path, gaps=(Gap(summary=str(error)),))
    return Report(
        command=report.command,
        scope=path,
        findings=report.findings,
        gaps=report.gaps,
        action=report.action,
        exclude=report.exclude,
    )
