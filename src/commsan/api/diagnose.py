"""Explain a job from its logs, dumps and recordings."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from commsan.api.evidence import Gathered
from commsan.api.paths import StrPath, names_of
from commsan.model.finding import Gap
from commsan.model.report import Report
from commsan.readers.config import ConfigSource, use_config


def diagnose(
    paths: StrPath | Iterable[StrPath],
    *,
    progress: Callable[[int, int], None] | None = None,
    config: ConfigSource = None,
) -> Report:
    """Explain one job from files, folders or archives; "-" is standard input.

    Of several jobs, it explains the newest, and a gap names the others. `progress` is called with
    the bytes read and the total. `config` is the file with the site's signatures, by default the
    nearest commsan.toml. Raises `InputError` where a path is missing, nothing is readable, or that
    file has a mistake.
    """
    use_config(config)
    gathered = Gathered(names_of(paths), progress)
    newest, *others = gathered.jobs
    if not others:
        return gathered.report(newest)
    count = f"the newest of {len(gathered.jobs):,} jobs"
    left = gathered.name_of(others[0]) + f" and {len(others) - 1:,} more" * (len(others) > 1)
    gap = Gap(
        file=gathered.name_of(newest),
        summary=f"is {count} here, and this report leaves out {left}",
        remedy="Use --each to diagnose them all.",
    )
    report = gathered.report(newest, [gap])
    return replace(report, scope=f"{report.scope}; {count}")
