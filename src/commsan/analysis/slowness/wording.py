"""A cause of slowness in words."""

from dataclasses import replace
from typing import NamedTuple

from commsan.analysis.describe import distinct
from commsan.analysis.slowness.activities import activity_of
from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.links import USUAL_BYTES_PER_S
from commsan.analysis.slowness.window import Window
from commsan.model.finding import Fallout, Finding, Site
from commsan.model.frames import sites_of, user_frames
from commsan.model.ranks import name_ranks, rank_ranges
from commsan.model.timing import Slowness
from commsan.model.tracks import Timeline
from commsan.model.words import counted, duration, listed

CAUSE = "process.slow"

_STARVED = (
    "Give it a processor of its own: look for other processes on that host, a CPU limit, or more"
    " threads and loader workers than cores."
)
_PROBE = "Run `commsan probe` under the job's launcher, to compare the links and the interfaces."
_FOLLOW = "If the delay stays with the host when the ranks are placed otherwise, exclude the host."
_FIXES = {
    "rank": ("Speed up that work, prefetch it, or share it among the ranks.", _FOLLOW),
    "host": (
        "Exclude the host, or look there for throttling (`nvidia-smi -q -d PERFORMANCE`), slow"
        " storage and other jobs.",
    ),
    "stage": ("Move layers from that stage to the others, counting the embedding and the loss.",),
    "uneven": (
        "Give the ranks equal work in each step: pack or bucket sequences by length, and balance"
        " experts and microbatches by cost.",
    ),
    "link": (_PROBE,),
    "slowed": (
        "Look at what changed in that step: a schedule, the data, a growing list or cache, or the"
        " hosts' load.",
    ),
}
_PAUSE_FIXES = {
    "checkpoint": "Save less often, or in the background with DCP's `async_save`.",
    "evaluation": "Evaluate less often, on every rank at once, or in another job.",
    "garbage collection": "Call gc.freeze() after start-up. Or call gc.disable(), and gc.collect()"
    " on all ranks in the same step, seldom.",
    "": "Do that less often, or in the background.",
}
_LAUNCH_TIMES = (
    "these are the hosts' times, and the devices may hide some of the delay;"
    " --nccl-plugin device times the devices"
)


class Setting(NamedTuple):
    """What holds for all the causes of one job."""

    timeline: Timeline
    step_s: float
    is_inferred: bool
    window: Window | None
    hides_waits: bool


def finding_of(cause: Cause, cost: Slowness, setting: Setting) -> Finding:
    timeline, actual = setting.timeline, cause.within or cause
    known = {rank: track.host for rank, track in timeline.tracks.items()} | timeline.hosts
    hosts = distinct(known[rank] for rank in cause.ranks if known.get(rank))
    is_bound = cause.is_estimate and cause.kind != "slowed"
    gain = f"without it the job runs {'up to ' * is_bound}{_times(cost.gain)} as fast"
    if cause.behind:
        step_s, saved_s = cause.behind
        later = _times(step_s / max(step_s - saved_s, 1e-9))
        gain = f"once the other causes are gone, the job runs {later} as fast without it"
    is_everyone = len(cause.ranks) == len(known)
    others = tuple(sorted(known.keys() - set(cause.ranks))) if cause.ranks else ()
    verb = "wait" if len(others) > 1 else "waits"
    is_unsure = actual.is_estimate or setting.hides_waits
    return Finding(
        cause=CAUSE,
        # On a busy machine, some rank is always short of a processor.
        severity="note" if cause.is_starved and actual.kind != "host" else "warning",
        certainty="possible" if is_unsure else "likely",
        summary=f"{_what(cause, hosts, is_everyone)}; {gain}",
        ranks=cause.ranks,
        hosts=hosts if not is_everyone or cause.kind == "link" else (),
        sites=_sites(cause),
        context=tuple(_context(cause, setting)),
        fix=_fixes(cause, hosts),
        fallout=(Fallout(summary=f"{verb} for that", ranks=others),) if others else (),
        attempt=timeline.attempt,
        step=None if setting.is_inferred else cause.step,
        slowness=Slowness(kind=cause.kind, gain=cost.gain, step_s=cost.step_s),
    )


def _what(cause: Cause, hosts: tuple[str, ...], is_everyone: bool) -> str:
    extra, where = duration(cause.extra_s), _where(cause)
    if cause.kind == "slowed":
        since = f"since {'about ' * (not cause.is_step_exact)}step {cause.step}"
        what = _what(cause.within, hosts, is_everyone) if cause.within else _since(cause)
        return f"{since}, {what}"
    if cause.phase:
        first, last, extra_s = cause.phase
        then = _what(replace(cause, phase=None, extra_s=extra_s), hosts, is_everyone)
        return f"in steps {first} to {last}, {then}"
    if cause.kind == "link":
        return _link(cause, hosts)
    if cause.kind == "uneven":
        return f"the ranks' work{where} is uneven, and each step waits for whichever has the most"
    if cause.kind == "pause":
        return _pause(cause, is_everyone)
    who, is_one = name_ranks(cause.ranks), len(cause.ranks) == 1
    if cause.kind == "host":
        is_one = len(hosts) == 1
        who = f"host{'s' * (not is_one)} {listed(hosts)} ({who})"
    elif cause.kind == "stage":
        is_one = len(cause.stages) == 1
        who = f"pipeline stage{'s' * (not is_one)} {rank_ranges(cause.stages)} ({who})"
    if cause.is_starved:
        return f"{who} lose{'s' * is_one} {extra} of each step waiting for a processor"
    if where:
        return f"{who} spend{'s' * is_one} {extra} more of each step{where}"
    return f"{who} work{'s' * is_one} {extra} longer in each step than the others"


def _since(cause: Cause) -> str:
    took = f"a step takes {duration(cause.saved_s)} longer"
    if cause.is_starved:
        return f"{took}, as ranks wait for a processor"
    if cause.ranks:
        return f"{took}, as {name_ranks(cause.ranks, 'works', 'work')} longer{_where(cause)}"
    if cause.extra_s:
        return f"{took}, as every rank works longer{_where(cause)}"
    return took if cause.is_estimate else f"{took}, all of it in waiting and transfer"


def _link(cause: Cause, hosts: tuple[str, ...]) -> str:
    ends = ""
    if cause.ranks:
        ends = f" {'between' if len(cause.ranks) > 1 else 'to or from'} {name_ranks(cause.ranks)}"
    if cause.transfer:
        own, usual = map(duration, cause.transfer)
        return f"a transfer{ends} takes {own}, and {usual} on like routes"
    return f"transfers{ends or ' between the hosts'} run at {cause.bytes_per_s / 1e6:.2g} MB/s"


def _pause(cause: Cause, is_everyone: bool) -> str:
    if not cause.ranks:
        return "the ranks collect garbage in different steps, and each time all wait"
    who = "every rank pauses" if is_everyone else name_ranks(cause.ranks, "pauses", "pause")
    when = f"every {counted(cause.period, 'step')}" if cause.period else "again and again"
    why = " to collect garbage" if cause.is_collector else _where(cause)
    return f"{who} for {duration(cause.extra_s)} {when}{why}"


def _where(cause: Cause) -> str:
    for frame in user_frames(cause.frames)[:1]:
        line = f"{frame.file.rpartition('/')[2]}:{frame.line}"
        is_named = frame.function not in ("", "<module>")
        return f" in {frame.function} ({line})" if is_named else f" at {line}"
    return ""


def _sites(cause: Cause) -> tuple[Site, ...]:
    rank = next(iter(cause.ranks), None)
    is_incidental = cause.is_starved or (cause.is_collector and not activity_of(cause.frames))
    if is_incidental:
        return ()
    if cause.frames:
        return sites_of(cause.frames, rank, "the time goes here")
    is_link = (cause.within or cause).kind == "link"
    return sites_of(cause.late_at, rank, "the slow transfer" if is_link else "comes late to this")


def _context(cause: Cause, setting: Setting) -> list[str]:
    step_s, actual = setting.step_s, cause.within or cause
    step = "a round of its calls" if setting.is_inferred else "a step"
    less = duration(max(step_s - cause.saved_s, 0.0))
    lines = [f"{step} takes {duration(step_s)} on average, and would take {less}"]
    if cause.behind:
        lines = []
    if cause.kind == "slowed":
        then, now = duration(cause.before_s), duration(cause.before_s + cause.saved_s)
        lines = [f"{step} took {then}, and now takes {now}"]
    if actual.kind == "stage":
        balanced = _times(step_s / max(step_s - actual.balanced_s, 1e-9))
        lines.append(f"with that work spread over all stages, the job runs {balanced} as fast")
    if actual.bytes_per_s:
        lines.append(f"the gain assumes {USUAL_BYTES_PER_S / 1e9:g} GB/s")
    if setting.timeline.source == "launch":
        lines.append(_LAUNCH_TIMES)
    elif setting.timeline.source == "device" and actual.kind in ("rank", "host", "stage", "uneven"):
        is_cautious = setting.window and setting.window.may_overlap
        lines.append(
            "work beside NCCL's kernels is not seen, so the true gain may be higher"
            if is_cautious
            else "the gain is less if the others go on computing while their kernels wait"
        )
    elif setting.hides_waits:
        lines.append("some calls are waited for through futures, and those waits look like work")
    return lines


def _fixes(cause: Cause, hosts: tuple[str, ...]) -> tuple[str, ...]:
    actual = cause.within or cause
    if cause.is_starved:
        return (_STARVED,)
    if actual.kind == "pause":
        activity = "garbage collection" if actual.is_collector else activity_of(actual.frames)
        return (_PAUSE_FIXES[activity],)
    if actual.kind == "slowed" and not actual.extra_s and not actual.is_estimate:
        return (_PROBE,)
    fixes = _FIXES[actual.kind]
    if actual.kind == "rank" and not actual.frames:
        fixes = (
            "Compare its input, its extra work and its device's clock speed with a peer's.",
            _FOLLOW,
        )
    if actual.kind == "stage" and len(hosts) <= 1:
        fixes += ("A slow device looks the same. " + _FOLLOW,)
    return (*_FIXES["slowed"], *fixes) if cause.within else fixes


def _times(gain: float) -> str:
    return f"{gain:.{2 if gain < 2 else 1 if gain < 10 else 0}f} times"
