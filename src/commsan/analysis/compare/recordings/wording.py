"""The finding for the first difference between two recordings."""

from collections.abc import Iterator

from msgspec.structs import replace

from commsan.analysis.compare.curves.first_difference import Tolerance
from commsan.analysis.compare.recordings.origins import Origin, Outcome
from commsan.analysis.compare.recordings.runs import RunWorld
from commsan.analysis.compare.recordings.walk import Difference
from commsan.analysis.describe import hosts_of, location, operation, payload, site_of, sites_for
from commsan.analysis.recordings.fingerprints.wording import message, side
from commsan.model.finding import Fallout, Finding, Side, Site
from commsan.model.fingerprints import FingerprintedOp
from commsan.model.frames import sites_of
from commsan.model.ops import Op
from commsan.model.ranks import name_ranks
from commsan.model.recording import lane_of

_ROUNDING = 1e-5
_HAZARDS = {"written": "writes to", "freed": "frees", "swapped": "frees", "resized": "resizes"}


def diverged(a: RunWorld, b: RunWorld, outcome: Outcome, tolerance: Tolerance) -> Finding:
    origin = outcome.origins[0]
    first = origin.differences[0]
    sent = next((each for each in reversed(origin.sent) if each), None)
    ranks = sorted({each.rank for each in origin.differences} | ({sent.op.rank} if sent else set()))
    doubts = list(_doubts(a, b, outcome, first))
    ops = [p.op for each in origin.differences for p in (each.b, each.a) if p]
    blame = list(_misuse(a, b, origin))
    apart = [f"independently, {headline(a, b, other)}" for other in outcome.origins[1:3]]
    after = tuple(r for r, walk in outcome.walks.items() if walk.difference and r not in ranks)
    sites = [*sites_for([*([sent.op] if sent else []), *ops])]
    sites += (site for _, own in blame for site in own)
    code = {**a.source_lines(ranks), **b.source_lines(ranks)}

    def quoted(site: Site) -> Site:
        return replace(site, code=code.get((site.file, site.line), site.code))

    return Finding(
        cause="data.diverged",
        severity="error",
        certainty="likely" if doubts else "proven",
        summary=headline(a, b, origin),
        ranks=tuple(ranks),
        hosts=hosts_of(b.world, ranks),
        attempt=b.recorded.attempt,
        context=(
            f"{location((b if first.b else a).world, first.op)}; call {first.nth} from this line",
            *_explanation(a, b, origin, tolerance),
            *(text for text, _ in blame),
            *doubts,
            *apart,
        ),
        sites=tuple(map(quoted, sites)),
        sides=tuple(replace(s, site=s.site and quoted(s.site)) for s in _sides(a, b, origin)),
        fix=tuple(_advice(origin, tolerance)),
        fallout=(Fallout(summary="differed only afterwards", ranks=after),) if after else (),
    )


def headline(a: RunWorld, b: RunWorld, origin: Origin) -> str:
    first, ranks = origin.differences[0], [each.rank for each in origin.differences]
    op = first.op
    if first.kind == "input":
        return f"{name_ranks(ranks)} first computed a different input, for {message(op)}"
    if first.kind == "output" and op.is_p2p:
        return f"{message(op)} was sent the same in both runs, and changed in transit"
    if first.kind == "output":
        return (
            f"{message(op)} had the same inputs in both runs, and its result on "
            f"{name_ranks(ranks)} changed in transit"
        )
    if op.is_p2p:
        ranks = [first.rank]
    calls = f"the sequence of operations differs: {name_ranks(ranks, 'calls', 'call')}"
    if not (first.a and first.b):
        return f"{calls} {operation(op)} only in {(b if first.b else a).run.name}"
    ours, theirs = _telling_apart(first.a.op, first.b.op)
    return f"{calls} {ours} in {a.run.name}, but {theirs} in {b.run.name}"


def at_line(op: Op) -> str:
    site = site_of(op)
    return f" at {site.file.rpartition('/')[2]}:{site.line}" if site else ""


def _telling_apart(x: Op, y: Op) -> tuple[str, str]:
    """Describe two calls in no more detail than it takes."""

    def descriptions(op: Op) -> Iterator[str]:
        yield operation(op)
        yield f"{operation(op)} of {payload(op)}"
        yield f"{operation(op)} ({op.reduce_op})"
        yield f"{operation(op)} with root {op.peer}"
        yield f"{operation(op)} with splits {op.sends} and {op.receives}"
        yield f"{operation(op)}{at_line(op)}"

    pairs = list(zip(descriptions(x), descriptions(y), strict=True))
    return next(((ours, theirs) for ours, theirs in pairs if ours != theirs), pairs[0])


def _explanation(a: RunWorld, b: RunWorld, origin: Origin, tolerance: Tolerance) -> Iterator[str]:
    first = origin.differences[0]
    same = "the same" if tolerance.is_exact else "within the tolerance"
    if first.kind == "input":
        yield f"it arose in computation: all that the rank was seen to receive before was {same}"
    elif first.kind == "sequence":
        lane = (b if first.b else a).lane(lane_of(first.op))
        ours, theirs = (run_world.counts(first.rank).get(lane, 0) for run_world in (a, b))
        if ours != theirs:
            yield f"{a.run.name} has {ours:,} calls there, and {b.run.name} {theirs:,}"
    for run_world, sent, got in zip((a, b), origin.sent, (first.a, first.b), strict=True):
        if _is_corrupted(sent, got):
            yield f"it is in {run_world.run.name} that what arrived is not what was sent"


def _is_corrupted(sent: FingerprintedOp | None, got: FingerprintedOp | None) -> bool:
    return bool(sent and got and sent.input and got.output and sent.input.hash != got.output.hash)


def _misuse(a: RunWorld, b: RunWorld, origin: Origin) -> Iterator[tuple[str, tuple[Site, ...]]]:
    """Yield what a run's own checks saw done to the buffers of the line that sent the message."""
    first = origin.differences[0]
    for run_world, sent, got in zip((a, b), origin.sent, (first.a, first.b), strict=True):
        if not (sent and _is_corrupted(sent, got)):
            continue
        hazards = run_world.recorded.ranks[sent.op.rank].hazards
        own = [h for h in hazards if h.kind in _HAZARDS and lane_of(h.op) == lane_of(sent.op)]
        if hazard := next((h for h in own if h.frames), own[0] if own else None):
            text = f"rank {sent.op.rank} {_HAZARDS[hazard.kind]} send buffers before their wait"
            yield text, sites_of(hazard.frames, sent.op.rank, "done here")[-1:]


def _doubts(a: RunWorld, b: RunWorld, outcome: Outcome, first: Difference) -> Iterator[str]:
    if len(outcome.walks) < b.recorded.size:
        yield "it may have begun on a rank that left no recording"
    if any(walk.before_hole is not None for walk in outcome.walks.values()):
        yield "it may have begun earlier, in operations whose records are gone"
    unread = (lane for walk in outcome.walks.values() for lane in walk.unread)
    if first.kind == "output" and any(lane.group == first.op.group for lane in unread):
        yield "some inputs in this group could not be read, and may have differed"
    if first.kind == "input" and outcome.walks[first.rank].has_unread_result:
        yield "it may have reached the rank in an earlier result, which could not be read"
    if first.kind == "input" and any(h.recorded.ranks[first.rank].unseen for h in (a, b)):
        yield "it may have reached the rank through traffic that is not recorded"


def _sides(a: RunWorld, b: RunWorld, origin: Origin) -> Iterator[Side]:
    first = origin.differences[0]
    if sent := origin.sent_in_b:
        yield side(sent.op, sent.input, f"send in {b.run.name}")
    for run_world, each in ((a, first.a), (b, first.b)):
        if each:
            yield side(each.op, first.value(each), f"{each.op.kind} in {run_world.run.name}")


def _advice(origin: Origin, tolerance: Tolerance) -> Iterator[str]:
    first = origin.differences[0]
    if first.kind == "sequence":
        yield "Find the branch, the setting or the data that leads to this call in one run only."
        return
    if first.kind == "input":
        yield (
            "Look at what was computed since the rank's previous operation: its batch, its random "
            "state, a setting, or a kernel that is not deterministic."
        )
    elif first.op.reduce_op:
        yield "Another algorithm, topology or library version adds up in another order."
    if first.kind == "output":
        yield "Run `commsan diagnose` on each recording: it names buffers touched in flight."
    x, y = (first.value(call) if call else None for call in (first.a, first.b))
    if x and y and tolerance.is_exact and abs(x.norm - y.norm) <= _ROUNDING * x.norm:
        yield "The norms are close enough for rounding. To look past it, pass `--rtol 1e-3`."
