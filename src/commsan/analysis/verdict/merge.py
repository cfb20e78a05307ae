"""One report from several sources of evidence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from commsan.analysis.describe import distinct, distinct_sites
from commsan.analysis.rank_sets import RankRole, rank_sets, with_culprits
from commsan.analysis.verdict.causality import explains, with_effect
from commsan.analysis.verdict.observation import Kind, Observation, SourceReport, kind_of, observe
from commsan.analysis.verdict.rules import BETWEEN_SOURCES, SYMPTOM, Fold, may_share_ranks
from commsan.model.finding import Finding
from commsan.model.grades import CERTAINTIES, SEVERITIES
from commsan.model.report import RankSet, Report

Row = TypeVar("Row")


@dataclass(eq=False)
class _Entry:
    """One fault, and the numbers of the sources that report it."""

    seen: Observation
    sources: set[int]


def merge_reports(parts: Sequence[SourceReport | Report]) -> Report:
    """Merge reports on one job, the most trustworthy first, so that the root cause leads.

    A plain `Report` counts as a source that knows no more than its findings say.
    """
    sources = list(map(_as_source, parts))
    ordered = sorted(_fold(_entries(sources)), key=_prominence)
    overviews = [source.overview for source in sources]
    sets = _rank_sets(overviews)
    findings = tuple(_with_hosts(each.finding, sets) for each in ordered)
    root = findings[0] if findings and findings[0].severity == "error" else None
    recorded = next((part for part in overviews if part.recorder), Report())
    return Report(
        findings=findings,
        groups=_first(part.groups for part in overviews),
        gaps=distinct(gap for part in overviews for gap in part.gaps),
        scope="; ".join(distinct(part.scope for part in overviews if part.scope)),
        ranks=with_culprits(sets, root.ranks if root else ()),
        waits=_first(part.waits for part in overviews),
        timeline=_first(part.timeline for part in overviews),
        stacks=_first(part.stacks for part in overviews),
        versions={name: v for part in reversed(overviews) for name, v in part.versions.items()},
        settings={name: v for part in reversed(overviews) for name, v in part.settings.items()},
        stages=tuple(stage for part in overviews for stage in part.stages),
        curves=tuple(curve for part in overviews for curve in part.curves),
        links=tuple(link for part in overviews for link in part.links),
        recorder=recorded.recorder,
        recorder_reason=recorded.recorder_reason,
        timing=next((part.timing for part in overviews if part.timing), None),
        dry_run=next((part.dry_run for part in overviews if part.dry_run), None),
    )


def _as_source(part: SourceReport | Report) -> SourceReport:
    return SourceReport([*map(observe, part.findings)], part) if isinstance(part, Report) else part


def _prominence(seen: Observation) -> tuple[int, int, bool, tuple[int, int]]:
    """What ended the job comes before a wrong result, whichever source knows of it."""
    is_silent = seen.is_error and seen.kind is Kind.WRONG_RESULT
    return SEVERITIES.index(seen.finding.severity), -seen.finding.attempt, is_silent, seen.trust


def _first(choices: Iterable[tuple[Row, ...]]) -> tuple[Row, ...]:
    return next((rows for rows in choices if rows), ())


def _entries(sources: Sequence[SourceReport]) -> list[_Entry]:
    """Number the attempts alike, and make one entry of a fault that several sources report."""
    latest = latest_attempt(sources)
    entries: list[_Entry] = []
    for number, source in enumerate(sources):
        earlier = list(entries)
        shift = 0 if source.last_attempt is None else latest - source.last_attempt
        for position, seen in enumerate(source.observations):
            seen = seen.amended(attempt=seen.finding.attempt + shift)
            # The finer kinds hold only against the other observations of the same source.
            seen = replace(seen, kind=kind_of(seen.finding), trust=(number, position))
            if entry := next((each for each in earlier if _is_same_fault(each.seen, seen)), None):
                entry.seen = _seen_by_both(entry.seen, seen)
                entry.sources.add(number)
            else:
                entries.append(_Entry(seen, {number}))
    return entries


def latest_attempt(parts: Sequence[SourceReport | Report]) -> int:
    """Return the lowest number for the latest attempt that leaves room for every finding."""
    numbers = [0]
    for observations, _, last in map(_as_source, parts):
        attempts = (each.finding.attempt for each in observations)
        numbers += attempts if last is None else (last - attempt for attempt in attempts)
    return max(numbers)


def _is_same_fault(first: Observation, second: Observation) -> bool:
    one, other = first.finding, second.finding
    if one.attempt != other.attempt:
        return False
    if not (first.is_error and second.is_error):
        return (one.cause, one.summary) == (other.cause, other.summary)
    # A log sees only bytes where a recording sees the dtype, and so on.
    family = one.cause.partition(".")[0]
    are_alike = first.kind is second.kind is Kind.MISMATCH and other.cause.startswith(family)
    return (one.cause == other.cause or are_alike) and may_share_ranks(one, other)


def _seen_by_both(first: Observation, second: Observation) -> Observation:
    finding = _combined(first.finding, second.finding)
    facts = replace(
        first.facts,
        from_communication=first.facts.from_communication or second.facts.from_communication,
        by_scheduler=first.facts.by_scheduler or second.facts.by_scheduler,
    )
    return replace(first, finding=finding, kind=kind_of(finding), facts=facts)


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


def _fold(entries: list[_Entry]) -> list[Observation]:
    """Fold each error under the one that it follows from: least trusted first, symptoms last."""
    errors = [entry for entry in entries if entry.seen.is_error]
    effects = sorted(errors, key=lambda e: (e.seen.kind not in SYMPTOM, e.seen.trust), reverse=True)
    for effect in effects:
        for cause in sorted(errors, key=lambda entry: entry.seen.trust):
            if cause is not effect and (fold := _explains(cause, effect)):
                cause.seen = with_effect(cause.seen, effect.seen, fold)
                # The cause takes its effect's place, unless that would put it before an error
                # that its own source ranks higher.
                if cause.sources.isdisjoint(effect.sources) and not _has_earlier(errors, cause):
                    cause.seen = replace(cause.seen, trust=min(cause.seen.trust, effect.seen.trust))
                errors.remove(effect)
                entries.remove(effect)
                break
    return [entry.seen for entry in entries]


def _has_earlier(errors: list[_Entry], entry: _Entry) -> bool:
    source, _ = entry.seen.trust
    return any((source, 0) <= other.seen.trust < entry.seen.trust for other in errors)


def _explains(cause: _Entry, effect: _Entry) -> Fold | None:
    is_later_symptom = cause.seen.trust < effect.seen.trust and effect.seen.kind in SYMPTOM
    if cause.sources == effect.sources and not is_later_symptom:
        return None  # these two have been weighed within their source
    return explains(cause.seen, effect.seen, BETWEEN_SOURCES)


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
