"""Finds the rank and the line at which NaN or infinity first enters communication."""

from collections.abc import Iterable

from msgspec.structs import replace

from commsan.analysis.describe import hosts_of, location, sites_for
from commsan.analysis.findings import at_most_likely, at_most_warning, with_note
from commsan.analysis.recordings.fingerprints.wording import message, side
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.finding import Certainty, Fallout, Finding
from commsan.model.fingerprints import FingerprintSummary, NonFiniteSpan
from commsan.model.lanes import LaneKey
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.recording import lane_of
from commsan.model.words import counted

# A scaler that starts at 2**32 may halve this often before the gradients fit.
_SCALER_STEPS = 32

_FIND_IT = (
    "Look at what that rank computed just before this line: its batch, a division, a log or a "
    "square root, or an overflow in half precision.",
    "`torch.autograd.detect_anomaly()` names the operator, if it is in the backward pass.",
)


def review_non_finite(
    recorded: RecordedWorld, world: World, final: bool, corrupted: list[Finding]
) -> list[Finding]:
    """Return `corrupted` together with what there is to say of NaN, which it may explain."""
    summaries = list(recorded.fingerprints.values())
    last = [each.last_span for each in summaries if each.last_span]
    masks = [each.mask for each in summaries if each.mask]
    if not last:
        return [*corrupted, *([_mask(world, masks)] if masks else [])]
    lasting = [span for span in last if not span.is_over]
    if lasting:
        origins = _origins(lasting) or _origins(last)
    else:
        origins = _origins(each.first_span for each in summaries if each.first_span)
    if not origins and corrupted:
        fallout = Fallout(summary="received NaN or infinity", ranks=_ranks(last))
        return [replace(corrupted[0], fallout=(fallout,))]
    if not origins and not final:
        return []  # the rank that it came from may not have been read yet
    finding = (
        _origin_finding(recorded, world, origins)
        if origins
        else _without_origin(world, lasting or last)
    )
    if masks:
        earlier = f"rank {masks[0].op.rank} had passed on infinity in {message(masks[0].op)}"
        finding = at_most_likely(with_note(finding, earlier))
    spread = tuple(rank for rank in _ranks(last) if rank not in finding.ranks)
    if origins and spread:
        finding = replace(finding, fallout=(Fallout(summary="got it in turn", ranks=spread),))
    return [*corrupted, _with_outcome(finding, summaries, lasting, final)]


def _ranks(spans: Iterable[NonFiniteSpan]) -> tuple[int, ...]:
    return tuple(sorted({span.op.rank for span in spans}))


def _origins(spans: Iterable[NonFiniteSpan]) -> list[NonFiniteSpan]:
    """Return the spans that began in a rank's own input, before it could have received one."""
    own = [span for span in spans if not span.was_received]
    first: dict[tuple[LaneKey, int | None], int] = {}  # by the lane, and a message's receiver
    for op in (span.op for span in own):
        lane = LaneKey(op.group, "recv", op.rank, op.tag) if op.is_p2p else lane_of(op)
        key = lane, op.peer if op.is_p2p else None
        first[key] = min(first.get(key, op.seq or 0), op.seq or 0)

    def has_received(span: NonFiniteSpan) -> bool:
        return any(
            first.get((lane, span.op.rank if lane.direction else None), reached + 1) <= reached
            for lane, reached in span.lane_seqs
        )

    earliest = [span for span in own if not has_received(span)] or own
    places = [(lane_of(span.op), span.op.seq) for span in earliest]
    return [span for span, place in zip(earliest, places, strict=True) if place == places[0]]


def _what(span: NonFiniteSpan) -> str:
    return "NaN" if span.first.has_nan else "infinity"


def _finding(
    world: World, spans: list[NonFiniteSpan], certainty: Certainty, summary: str, *fix: str
) -> Finding:
    """Return an error that shows these spans, and blames no rank yet."""
    return Finding(
        cause="data.non-finite",
        severity="error",
        certainty=certainty,
        summary=summary,
        attempt=world.attempt,
        step=spans[0].op.step or None,
        context=(location(world, spans[0].op),),
        sites=sites_for([span.op for span in spans]),
        sides=tuple(side(span.op, span.first) for span in spans[:8]),
        fix=fix,
    )


def _origin_finding(recorded: RecordedWorld, world: World, origins: list[NonFiniteSpan]) -> Finding:
    first, ranks = origins[0], _ranks(origins)
    is_whole = len(recorded.ranks) == recorded.size and not any(
        summary.lost_records or summary.broken or not summary.fingerprints
        for summary in recorded.ranks.values()
    )
    summary = f"{_what(first)} first enters communication from {name_ranks(ranks)}, "
    summary += f"in {message(first.op)}"
    finding = _finding(world, origins, "proven" if is_whole else "likely", summary, *_FIND_IT)
    return replace(finding, ranks=ranks, hosts=hosts_of(world, ranks))


def _without_origin(world: World, spans: list[NonFiniteSpan]) -> Finding:
    first = next((span for span in spans if span.op.reduce_op), spans[0])
    advice = "Divide before summing, or reduce in a wider dtype: the sum itself may overflow."
    fix = advice if first.op.reduce_op else "Record every rank with `--fingerprint`."
    summary = f"{message(first.op)} gives {_what(first)} that no recorded rank put in"
    return _finding(world, [first], "likely", summary, fix)


def _mask(world: World, masks: list[NonFiniteSpan]) -> Finding:
    origins = _origins(masks)
    first, ranks = origins[0], _ranks(origins)
    summary = f"{name_ranks(ranks, 'puts', 'put')} infinity into {message(first.op)}"
    fix = "If this is a mask, nothing is wrong."
    finding = _finding(world, [first], "proven", summary, fix, _FIND_IT[0])
    finding = with_note(finding, "it did so from this line's first call, and no NaN came")
    return replace(finding, severity="warning", ranks=ranks)


def _with_outcome(
    finding: Finding, summaries: list[FingerprintSummary], lasting: list[NonFiniteSpan], final: bool
) -> Finding:
    """Lower a finding to a warning where the job recovered, or still may."""
    has_scaler = any(each.has_scaler for each in summaries)
    times = max(each.span_count for each in summaries)
    again = f", {counted(times, 'time')} in all" if times > 1 else ""
    if not lasting:
        outcome = f"{'the loss scaler' if has_scaler else 'the job'} recovered{again}"
    elif max(span.streak for span in lasting) > _SCALER_STEPS or (final and not has_scaler):
        return with_note(finding, "the job never got over it")
    else:
        outcome = "the loss scaler may recover" if has_scaler else "the job may yet recover"
    fix = ("A loss scaler skips such a step, so nothing is wrong unless it is frequent.",)
    finding = at_most_warning(with_note(finding, outcome))
    return replace(finding, fix=fix) if has_scaler else finding
