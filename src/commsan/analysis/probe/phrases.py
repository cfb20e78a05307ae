"""Wording that the stages share."""

from collections.abc import Iterable

from commsan.model.finding import Finding
from commsan.model.probe import ProbeResults
from commsan.model.ranks import name_ranks
from commsan.model.report import Report, Stage
from commsan.model.words import counted, listed


def hosts_of(results: ProbeResults, ranks: Iterable[int]) -> tuple[str, ...]:
    wanted = set(ranks)
    return tuple(dict.fromkeys(m.host for m in results.members if m.rank in wanted))


def who(results: ProbeResults, ranks: Iterable[int], singular: str = "", plural: str = "") -> str:
    """Return "rank 3 on node1", followed by the form of a verb that agrees with it."""
    ranks = set(ranks)
    verb = singular if len(ranks) == 1 else plural
    return f"{name_ranks(ranks)} on {listed(hosts_of(results, ranks), 3)} {verb}".rstrip()


def ranks_at_fault(findings: Iterable[Finding], tested: int) -> str:
    """Return "2 of 8 ranks"."""
    return f"{len({rank for each in findings for rank in each.ranks})} of {counted(tested, 'rank')}"


def rate(gigabytes_per_s: float) -> str:
    if gigabytes_per_s < 0.1:
        return f"{gigabytes_per_s * 1000:.3g} MB/s"
    return f"{gigabytes_per_s:.3g} GB/s"


def delay(microseconds: float) -> str:
    return f"{microseconds:.0f} us" if microseconds < 1000 else f"{microseconds / 1000:.1f} ms"


def skipped(name: str, reason: str) -> Report:
    return Report(stages=(Stage(name=name, status="skipped", detail=reason),))


def stage_report(name: str, findings: Iterable[Finding], passed: str, failed: str = "") -> Report:
    """A stage that fails with any finding, and is then described by the first by default."""
    found = tuple(findings)
    detail = (failed or found[0].summary) if found else passed
    stage = Stage(name=name, status="failed" if found else "passed", detail=detail)
    return Report(findings=found, stages=(stage,))
