"""One verdict from several kinds of evidence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from commsan.analysis.describe import distinct, distinct_sites
from commsan.analysis.rank_sets import RankRole, rank_sets, with_culprits
from commsan.analysis.verdict.causality import HANGS, is_symptom, leads_to, same_fault
from commsan.model.finding import Fallout, Finding
from commsan.model.grades import CERTAINTIES, SEVERITIES
from commsan.model.ranks import name_ranks
from commsan.model.report import RankSet, Report

Row = TypeVar("Row")


@dataclass(eq=False)
class _Entry:
    finding: Finding
    parts: set[int]
    place: tuple[int, int]


def merge_reports(parts: Sequence[Report]) -> Report:
    """Merge reports on one job, the most trustworthy first, so that the root cause leads."""
    entries = _merged(parts)
    _fold(entries)
    entries.sort(
        key=lambda entry: (
            SEVERITIES.index(entry.finding.severity),
            -entry.finding.attempt,
            entry.place,
        )
    )
    sets = _rank_sets(parts)
    findings = tuple(_with_hosts(entry.finding, sets) for entry in entries)
    root = findings[0] if findings and findings[0].severity == "error" else None
    return Report(
        findings=findings,
        groups=_first(part.groups for part in parts),
        gaps=distinct(gap for part in parts for gap in part.gaps),
        scope="; ".join(distinct(part.scope for part in parts if part.scope)),
        ranks=with_culprits(sets, root.ranks if root else ()),
        waits=_first(part.waits for part in parts),
        timeline=_first(part.timeline for part in parts),
        stacks=_first(part.stacks for part in parts),
        versions={name: v for part in reversed(parts) for name, v in part.versions.items()},
        settings={name: v for part in reversed(parts) for name, v in part.settings.items()},
        stages=tuple(stage for part in parts for stage in part.stages),
        curves=tuple(curve for part in parts for curve in part.curves),
        links=tuple(link for part in parts for link in part.links),
    )


def _first(choices: Iterable[tuple[Row, ...]]) -> tuple[Row, ...]:
    return next((rows for rows in choices if rows), ())


def _merged(parts: Sequence[Report]) -> list[_Entry]:
    """Number the attempts alike, and make one entry of a fault that several parts report."""
    attempts = [finding.attempt for part in parts for finding in part.findings]
    latest = max((max(attempt, -1 - attempt) for attempt in attempts), default=0)
    entries: list[_Entry] = []
    for number, part in enumerate(parts):
        earlier = list(entries)
        for position, finding in enumerate(part.findings):
            if finding.attempt < 0:
                finding = replace(finding, attempt=latest + 1 + finding.attempt)
            for entry in earlier:
                if entry.finding.attempt == finding.attempt and same_fault(entry.finding, finding):
                    entry.finding = _combined(entry.finding, finding)
                    entry.parts.add(number)
                    break
            else:
                entries.append(_Entry(finding, {number}, (number, position)))
    return entries


def _combined(first: Finding, second: Finding) -> Finding:
    """Keep the better source's words, unless only the other names ranks or is surer of them."""
    surer = CERTAINTIES.index(second.certainty) < CERTAINTIES.index(first.certainty)
    if second.ranks and (not first.ranks or (surer and first.certainty == "possible")):
        first, second = second, first
    agrees = set(second.ranks) <= set(first.ranks)
    told = {rank for each in first.fallout for rank in each.ranks}
    more = [each for each in second.fallout if not each.ranks or not told.issuperset(each.ranks)]
    return replace(
        first,
        hosts=distinct([*first.hosts, *(second.hosts if agrees else ())]),
        gpus=distinct([*first.gpus, *(second.gpus if agrees else ())]),
        pods=distinct([*first.pods, *(second.pods if agrees else ())]),
        sites=distinct([*first.sites, *distinct_sites([*first.sites, *second.sites])]),
        evidence=distinct([*first.evidence, *second.evidence]),
        fix=distinct([*first.fix, *(second.fix if second.references else ())]) or second.fix,
        fallout=distinct([*first.fallout, *more]),
        sides=first.sides or second.sides,
        references=distinct([*first.references, *second.references]),
    )


def _fold(entries: list[_Entry]) -> None:
    """Fold each error that follows from another under it, from the least trusted up."""
    errors = [entry for entry in entries if entry.finding.severity == "error"]
    for effect in sorted(errors, key=lambda e: (not is_symptom(e.finding), e.place), reverse=True):
        causes = (entry for entry in sorted(errors, key=lambda e: e.place) if entry is not effect)
        if cause := next((entry for entry in causes if _caused(entry, effect)), None):
            cause.finding = _with_effect(cause.finding, effect.finding)
            if cause.parts.isdisjoint(effect.parts) and not _has_earlier(errors, cause):
                cause.place = min(cause.place, effect.place)
            errors.remove(effect)
            entries.remove(effect)


def _has_earlier(errors: list[_Entry], entry: _Entry) -> bool:
    return any(e.place[0] == entry.place[0] and e.place < entry.place for e in errors)


def _caused(cause: _Entry, effect: _Entry) -> bool:
    if cause.finding.attempt != effect.finding.attempt:
        return False
    trusted = cause.place < effect.place
    if cause.parts == effect.parts and not (trusted and is_symptom(effect.finding)):
        return False  # the part has weighed these two already
    return leads_to(cause.finding, effect.finding, trusted=trusted)


def _with_effect(cause: Finding, effect: Finding) -> Finding:
    # Without ranks the summary stands alone, as it names its own.
    itself = Fallout(summary=effect.summary)
    waiting = effect.cause in HANGS and bool(effect.fallout)
    unblamed = set(effect.ranks) - set(cause.ranks) if cause.ranks else set()
    shown = [] if waiting and not unblamed else [itself]
    if is_symptom(effect) and cause.fallout and not effect.ranks:
        shown = []
    finding = replace(
        cause,
        fallout=distinct([*cause.fallout, *shown, *effect.fallout]),
        evidence=distinct([*cause.evidence, *effect.evidence[:2]]),
    )
    if effect.cause in HANGS and cause.cause not in HANGS and not cause.ranks and effect.ranks:
        note = f"the job waited for {name_ranks(effect.ranks)}"
        finding = replace(finding, context=(*finding.context, note))
        # A failure whose log names no rank is most likely that of the one rank that is missing.
        if len(effect.ranks) == 1 and cause.cause.startswith(("process.", "device.")):
            certainty = max(cause.certainty, effect.certainty, "likely", key=CERTAINTIES.index)
            return replace(finding, ranks=effect.ranks, certainty=certainty)
    return finding


def _rank_sets(parts: Sequence[Report]) -> tuple[RankSet, ...]:
    """Take each rank's role from the best part that knows it, and its host from any."""
    hosts: dict[int, str] = {}
    best: dict[int, RankSet] = {}
    for part in parts:
        for each in part.ranks:
            for rank in each.ranks:
                if each.host:
                    hosts.setdefault(rank, each.host)
                if rank not in best or (best[rank].role == "unknown" != each.role):
                    best[rank] = each
    return rank_sets(
        {rank: RankRole(hosts.get(rank, ""), each.role, each.detail) for rank, each in best.items()}
    )


def _with_hosts(finding: Finding, sets: Sequence[RankSet]) -> Finding:
    if finding.hosts or not finding.ranks:
        return finding
    ranks = set(finding.ranks)
    hosts = distinct(each.host for each in sets if each.host and ranks.intersection(each.ranks))
    return replace(finding, hosts=hosts)
