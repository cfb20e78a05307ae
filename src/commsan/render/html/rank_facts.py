"""Everything that a report says about particular ranks, for the panel of the selected one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from commsan.model import frames
from commsan.model.finding import Finding
from commsan.model.ranks import rank_ranges
from commsan.model.report import Report
from commsan.render import phrases
from commsan.render.html.standings import Standing
from commsan.render.plain import clip

# With this, the page of a 4,096-rank job stays under 3 MB whatever its ranks logged.
_MAX_BYTES_PER_KIND = 700_000
_MARKUP_BYTES = 100


class Fact(NamedTuple):
    """One entry of the panel, shown when any of `ranks` is selected."""

    ranks: tuple[int, ...]
    label: str
    text: str
    location: str = ""
    quote: str = ""


def rank_facts(report: Report, roles: Mapping[int, Standing]) -> list[Fact]:
    states: dict[str, list[int]] = {}
    for each in sorted(report.ranks, key=lambda each: each.role != "culprit"):
        if warned := [rank for rank in each.ranks if roles[rank] == "warned"]:
            states.setdefault(phrases.ROLES[each.role], []).extend(warned)  # the map does not say
        if each.detail:
            states.setdefault(each.detail, []).extend(each.ranks)
    findings = (fact for found in phrases.by_importance(report) for fact in _of_finding(found))
    state_facts = (Fact(tuple(ranks), "State", clip(text, 120)) for text, ranks in states.items())
    return [
        fact
        for kind in (state_facts, findings, _of_overview(report))
        for fact in _within_limit(kind)
    ]


def _within_limit(facts: Iterator[Fact]) -> Iterator[Fact]:
    remaining = _MAX_BYTES_PER_KIND
    for fact in facts:
        text, location = clip(fact.text, 240), clip(fact.location, 240)
        quote = clip(fact.quote, 400)
        content = f"{rank_ranges(fact.ranks, None)}{text}{location}{quote}"
        remaining -= _MARKUP_BYTES + len(content.encode(errors="replace"))
        if remaining < 0:
            return
        if fact.ranks:
            yield fact._replace(text=text, location=location, quote=quote)


def _of_finding(finding: Finding) -> Iterator[Fact]:
    yield Fact(finding.ranks, finding.severity.capitalize(), finding.summary)
    for side in finding.sides:
        did = " ".join(filter(None, (side.action, side.payload)))
        yield Fact(side.ranks, "Did", did, *phrases.location_and_code(side.site))
    for site in phrases.other_sites(finding):
        if site.rank is not None:
            yield Fact((site.rank,), "Source", site.label, *phrases.location_and_code(site))
    for item in finding.evidence:
        if item.rank is not None:
            yield Fact((item.rank,), "Evidence", "", phrases.location(item), item.text)
    for fallout in finding.fallout:
        yield Fact(fallout.ranks, "Fallout", phrases.fallout_phrase(fallout))


def _of_overview(report: Report) -> Iterator[Fact]:
    for wait in report.waits:
        yield Fact(wait.waiters, "Waits", wait.operation)
        yield Fact(
            wait.blockers, "Holds up", f"{phrases.few_ranks(wait.waiters)} in {wait.operation}"
        )
    for stack in report.stacks:
        if stack.frames:
            frame = min(stack.frames, key=lambda site: frames.owner(site.file))
            yield Fact(
                stack.ranks, "Stack", f"in {frame.function}", *phrases.location_and_code(frame)
            )
    for gap in phrases.merged_gaps(report.gaps):
        yield Fact(gap.ranks, "Gap", phrases.gap_phrase(gap))
    for link in report.links:
        if link.status != "ok":
            text = f"from rank {link.source} to rank {link.target}: {link.status}"
            yield Fact((link.source, link.target), "Link", text)
