"""The summary of many jobs, as text."""

from collections import Counter
from collections.abc import Sequence

from commsan.model.summary import Job, Summary, Tally
from commsan.model.words import counted
from commsan.render.plain import clip
from commsan.render.terminal import TerminalPage, aligned

_MACHINE_ROWS = 10


def render_summary(summary: Summary, colour: bool = False, width: int | None = None) -> str:
    page = TerminalPage(colour, width)
    _headline(page, summary)
    for noun, tallies in (("host", summary.hosts), ("GPU", summary.gpus)):
        shown = tallies[:_MACHINE_ROWS]
        _table(page, (noun, "jobs", "causes"), [(t.name, str(t.count), _causes(t)) for t in shown])
        if len(tallies) > len(shown):
            more = counted(len(tallies) - len(shown), f"more {noun}")
            page.line((f"  the JSON summary has {more}", "faint"))
    _table(page, ("cause", "jobs"), [(t.name, str(t.count)) for t in summary.causes])
    listed = [job for job in summary.jobs if job.status != "no-error"]
    _table(page, ("job", "action", "verdict"), [_job_row(job) for job in listed])
    return str(page)


def _headline(page: TerminalPage, summary: Summary) -> None:
    statuses = Counter[str](job.status for job in summary.jobs)
    failed = f"{statuses['failed']:,} of {counted(len(summary.jobs), 'job')} failed"
    others = (each for each in ("unreadable", "incomplete") if statuses[each])
    rest = "".join(f", {statuses[each]:,} {each}" for each in others)
    if summary.hosts and summary.hosts[0].suspect > 1:
        rest += f"; {summary.hosts[0].name} is at fault in {summary.hosts[0].suspect:,}"
    page.line((failed, "error" if statuses["failed"] else "good"), (rest, "strong"))


def _causes(tally: Tally) -> str:
    return ", ".join(cause + f" ({jobs})" * (jobs > 1) for cause, jobs in tally.causes.items())


def _job_row(job: Job) -> tuple[str, str, str]:
    if job.cause is None:
        return job.path, job.status, job.summary
    return job.path, job.action, f"{job.cause} ({job.certainty}): {job.summary}"


def _table(page: TerminalPage, heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if not rows:
        return
    page.blank()
    for index, (*cells, last) in enumerate(aligned([heading, *rows])):
        start = "  " + "".join(cells)
        limit = max(page.width - len(start), 60) if page.is_terminal else 200
        page.line((start + clip(last.rstrip(), limit), "" if index else "strong"))
