"""A report in Prometheus's text format, for node_exporter's textfile collector.

No label holds a rank, a host or a message, so the series are few at any world size.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple, get_args

from commsan.model.grades import SEVERITIES
from commsan.model.progress import LIVE, Phase, Progress
from commsan.model.report import Report
from commsan.render.plain import printable
from commsan.render.progress import waiting_shares

_CAUSES = 16

_Samples = Sequence[tuple[Mapping[str, str], float]]


class _Gauge(NamedTuple):
    name: str
    help: str
    samples: _Samples | float | None


def render_prometheus(report: Report) -> str:
    """What is unknown has no series. The `dir` label keeps apart the files of several jobs."""
    progress = report.progress
    shared = {"dir": progress.folder} if progress else {}
    lines = []
    for name, help, samples in (*(_job(report, progress) if progress else ()), *_findings(report)):
        if isinstance(samples, int | float):
            samples = [({}, samples)]
        if samples:
            lines += [f"# HELP commsan_{name} {help}", f"# TYPE commsan_{name} gauge"]
            lines += [
                f"commsan_{name}{_labels({**shared, **own})} {_number(v)}" for own, v in samples
            ]
    return "\n".join(lines)


def _job(report: Report, progress: Progress) -> Iterator[_Gauge]:
    phases = [({"phase": phase}, float(phase == progress.phase)) for phase in get_args(Phase)]
    yield _Gauge("phase", "1 for the phase that the job is in, and 0 for the others.", phases)
    yield _Gauge("no_news_seconds", "Time since any node wrote.", progress.no_news_s)
    yield _Gauge("exit_status", "The exit status of a job that has ended.", report.job_status)
    if not progress.size:
        return
    yield _Gauge("run_info", "The name of the newest run.", [({"run": progress.run}, 1)])
    yield _Gauge("ranks", "The size of the world.", progress.size)
    yield _Gauge("restarts", "How often the launcher has restarted the ranks.", progress.attempt)
    yield _Gauge(
        "unheard_ranks", "Ranks whose nodes have not written lately.", len(progress.unheard)
    )
    yield _Gauge("step", "The last step that every rank has ended.", progress.step)
    yield _Gauge("calls", "The most calls that one rank has made in this attempt.", progress.calls)
    if progress.phase in LIVE:
        blocked = {rank for each in progress.blocked for rank in each.ranks}
        longest = max((each.waited_s for each in progress.blocked), default=0.0)
        yield _Gauge("blocked_ranks", "Ranks that are waiting in a call now.", len(blocked))
        yield _Gauge("longest_wait_seconds", "The longest of the waits going on now.", longest)
        yield _Gauge("quiet_seconds", "Time since any rank made or ended a call.", progress.quiet_s)
    if timing := report.timing:
        yield _Gauge("step_duration_seconds", "The median of the last steps.", timing.latest_step_s)
        if shares := [each.share for each in waiting_shares(timing)]:
            values = {"least": shares[0], "median": median(shares), "most": shares[-1]}
            samples = [({"ranks": which}, value) for which, value in values.items()]
            yield _Gauge("waiting_ratio", "The share of the last steps spent in calls.", samples)


def _findings(report: Report) -> Iterator[_Gauge]:
    severities = Counter(finding.severity for finding in report.findings)
    counts = [({"severity": each}, severities[each]) for each in SEVERITIES]
    yield _Gauge("findings", "Findings, by their severity.", counts)
    causes = dict.fromkeys((f.cause, f.severity) for f in report.findings if f.severity != "note")
    samples = [({"cause": cause, "severity": severity}, 1) for cause, severity in causes]
    yield _Gauge("finding_info", "The causes of errors and warnings.", samples[:_CAUSES])
    yield _Gauge("gaps", "Things that could not be seen or checked.", len(report.gaps))


def _labels(labels: Mapping[str, str]) -> str:
    escaped = {
        name: printable(value).replace("\\", "\\\\").replace('"', '\\"')
        for name, value in labels.items()
    }
    pairs = ",".join(f'{name}="{value}"' for name, value in escaped.items())
    return f"{{{pairs}}}" if pairs else ""


def _number(value: float) -> str:
    return f"{round(value, 6):.15g}"
