"""The words in which every format tells how a job stands."""

from statistics import median
from typing import NamedTuple

from commsan.model.finding import Site
from commsan.model.progress import LIVE, Awaited, Blocked, Progress
from commsan.model.ranks import name_ranks
from commsan.model.report import Report
from commsan.model.timing import RankTiming, Timing
from commsan.model.words import counted, duration, listed
from commsan.render.phrases import few_ranks

_WORTH_TELLING_S = 5.0  # without a call, or without news
_RECENT_STEPS = 10
_EVEN = 0.05  # of a step: ranks whose shares differ by less wait alike


class Share(NamedTuple):
    """The part of the latest steps that some ranks spent in calls."""

    ranks: tuple[int, ...]
    share: float


def state_phrase(report: Report) -> str:
    """Return "running, after step 120", or nothing unless the report is `status`'s."""
    progress = report.progress
    if progress is None:
        return ""
    phase, reached = progress.phase, _reached(progress)
    if phase == "absent":
        return f"waiting for a job: {progress.detail}"
    if phase == "unknown":
        then = f"the last was {reached}" if reached else progress.detail
        return f"no news for {elapsed(progress.no_news_s or 0)}" + (f": {then}" if then else "")
    if phase not in LIVE:
        return " ".join(filter(None, (phase, progress.detail, reached)))
    if phase == "stalled" and progress.blocked:
        waited_s = max(each.waited_s for each in progress.blocked)
        start = f"stalled for {elapsed(waited_s)}"
    else:
        start = phase
    parts = [progress.detail]
    if phase == "running" and (progress.quiet_s or 0) > _WORTH_TELLING_S:
        parts.append(f"no rank has made a call for {elapsed(progress.quiet_s or 0)}")
    details = "; ".join(filter(None, parts))
    return f"{start}{reached and ', '}{reached}{details and ': '}{details}"


def progress_rows(report: Report, limit: int) -> list[tuple[str, list[str]]]:
    """Return labelled lists, of which none has more than `limit` entries and a count."""
    progress = report.progress
    if progress is None:
        return []
    timing = report.timing
    rows = [
        ("run", [_run_phrase(progress)] if progress.run else []),
        ("no news", [_unheard_phrase(report, progress)] if progress.unheard else []),
        ("step", [_step_phrase(timing)] if timing else []),
        ("waiting", _share_phrases(timing) if timing else []),
        ("blocked", _first([*map(_blocked_phrase, progress.blocked)], limit)),
        ("awaited", _first([*map(_awaited_phrase, progress.awaited)], limit)),
    ]
    return [(label, texts) for label, texts in rows if texts and any(texts)]


def waiting_shares(timing: Timing) -> list[Share]:
    """Return them for the latest steps, the least first. Ranks whose waits are unseen have none."""
    shares = ((each.ranks, _share(timing, each)) for each in timing.ranks)
    known = (Share(ranks, share) for ranks, share in shares if share is not None)
    return sorted(known, key=lambda each: each.share)


def elapsed(seconds: float) -> str:
    """Return "42 s", "12 min", "3.5 h" or "4 days"."""
    if seconds < 120:
        return f"{seconds:.{int(seconds < 2)}f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 2 * 86400 else f"{seconds / 86400:,.0f} days"


def _reached(progress: Progress) -> str:
    """Steps that are inferred from repeating calls are counted too seldom to be shown here."""
    if progress.step:
        return f"after step {progress.step:,}"
    return f"after {counted(progress.calls, 'call')}" if progress.calls else ""


def _run_phrase(progress: Progress) -> str:
    parts = [progress.run]
    if progress.size:
        parts.append(f"{counted(progress.size, 'rank')} on {counted(progress.hosts, 'host')}")
    if progress.attempt:
        parts.append(f"after {counted(progress.attempt, 'restart')}")
    if progress.phase in LIVE and (progress.no_news_s or 0) > _WORTH_TELLING_S:
        parts.append(f"as of {elapsed(progress.no_news_s or 0)} ago")
    return ", ".join(parts)


def _unheard_phrase(report: Report, progress: Progress) -> str:
    unheard = set(progress.unheard)
    if progress.phase == "unknown" and len(unheard) == progress.size:
        return ""  # the headline says it
    hosts = [each.host for each in report.ranks if each.host and unheard.intersection(each.ranks)]
    where = f" on {listed(hosts, 3)}" if hosts else ""
    return f"from {name_ranks(unheard)}{where}, for {elapsed(progress.unheard_s)}"


def _step_phrase(timing: Timing) -> str:
    phrase = f"{duration(timing.latest_step_s)} lately"
    usual_s = median(timing.step_s) if timing.step_s else timing.latest_step_s
    if abs(timing.latest_step_s - usual_s) > usual_s / 10:
        phrase += f", and {duration(usual_s)} in most of the run"
    return phrase + (", counting each round of repeating calls as one" * timing.is_inferred)


def _share_phrases(timing: Timing) -> list[str]:
    shares = waiting_shares(timing)
    if not shares:
        return ["cannot be seen: the ranks go on while their calls run"] if timing.ranks else []
    least = [each for each in shares if each.share < shares[0].share + _EVEN]
    rest = shares[len(least) :]
    if not rest:
        who = name_ranks((r for each in least for r in each.ranks), "spends", "spend")
        return [f"{who} {_percentages(least)} of a step in calls"]
    waiters = name_ranks((r for each in rest for r in each.ranks), "spends", "spend")
    fewest = [rank for each in least for rank in each.ranks]
    # In a large world, the rank that waits least stands for its neighbours.
    is_merged = any(len(each.ranks) > 1 for each in least)
    busiest = (
        f"some of {name_ranks(fewest)} wait" if is_merged else name_ranks(fewest, "waits", "wait")
    )
    return [
        f"{waiters} {_percentages(rest)} of a step waiting",
        f"{busiest} least: {_percentages(least)}",
    ]


def _share(timing: Timing, rank: RankTiming) -> float | None:
    blocked_s = total_s = 0.0
    starts = (timing.first_step - 1, *timing.steps)
    for start, end, step_s, share in zip(
        starts, timing.steps, timing.step_s, rank.blocked, strict=False
    ):
        if share is not None and end > timing.steps[-1] - _RECENT_STEPS:
            total_s += (end - start) * step_s
            blocked_s += (end - start) * step_s * share
    if total_s <= 0 and rank.waiting_s is not None:
        blocked_s = rank.waiting_s + (rank.transfer_s or 0.0)
        total_s = blocked_s + rank.work_s
    return blocked_s / total_s if total_s > 0 else None


def _percentages(shares: list[Share]) -> str:
    low, high = (f"{each.share * 100:.0f}" for each in (shares[0], shares[-1]))
    return f"{low}%" if low == high else f"{low} to {high}%"


def _blocked_phrase(blocked: Blocked) -> str:
    whom = f" for {few_ranks(blocked.blockers)}" if blocked.blockers else ""
    who = f"{few_ranks(blocked.ranks)} {'has' if len(blocked.ranks) == 1 else 'have'}"
    return (
        f"{who} waited {elapsed(blocked.waited_s)}{whom} in {blocked.operation}{_at(blocked.site)}"
    )


def _awaited_phrase(awaited: Awaited) -> str:
    where = f" on {listed(awaited.hosts, 3)}" if awaited.hosts else ""
    site = awaited.site
    code = f": {site.code.strip()}" if site and site.code else ""
    detail = f", {awaited.detail}" if awaited.detail else ""
    return f"{few_ranks(awaited.ranks)}{where}{detail}{_at(site)}{code}"


def _at(site: Site | None) -> str:
    return f", at {site.file.rpartition('/')[2]}:{site.line}" if site else ""


def _first(texts: list[str], limit: int) -> list[str]:
    rest = len(texts) - limit
    return [*texts[:limit], f"and {rest} more in the JSON report"] if rest > 1 else texts
