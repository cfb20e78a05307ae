"""Assesses what a job did to operations in flight, by the semantics of their backend."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from commsan.analysis.describe import (
    distinct_sites,
    hosts_of,
    location,
    operation,
    own_tensors,
    payload,
)
from commsan.analysis.hangs.search import hang_fallout
from commsan.analysis.recordings.comparison import Fetch
from commsan.analysis.recordings.failures import skipped_wait
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.knowledge.known_bugs.catalogue import early_reuse
from commsan.model.backends import traits_of
from commsan.model.finding import Certainty, Finding, Severity, Side, Site
from commsan.model.frames import TORCH, Frame, owner, user_frames
from commsan.model.grades import CERTAINTIES, SEVERITIES
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op, World
from commsan.model.ranks import name_ranks
from commsan.model.recording import Hazard, RankSummary, lane_of

_LOST_AFTER_S = 2.0
_VERBS = {
    "written": ("writes", "write"),
    "freed": ("frees", "free"),
    "swapped": ("replaces", "replace"),
    "resized": ("resizes", "resize"),
    "read": ("reads", "read"),
}
_PLAIN_CALLS = ("/distributed_c10d.py", "/c10d_logger.py")
_KEEP_HANDLE = "Keep every handle, in a list if need be, and call wait() on each."


@dataclass(frozen=True)
class _Assessment:
    """What one recorded hazard means on its backend."""

    hazard: Hazard
    cause: str
    severity: Severity
    certainty: Certainty
    consequence: str

    @property
    def order(self) -> tuple[int, bool, int]:
        severity, certainty = SEVERITIES.index(self.severity), CERTAINTIES.index(self.certainty)
        return severity, not self.hazard.frames, certainty


class HazardReview:
    """Makes findings of the buffers and handles that a world's ranks misused before a wait."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._delivered: dict[tuple[int, int], bool] = {}

    def findings(self, recorded: RecordedWorld, world: World) -> list[Finding]:
        """Return one finding for each cause and line, however many ranks and steps repeat it."""
        faults: dict[object, list[_Assessment]] = {}
        lost = {(op.rank, lane_of(op)) for op in lost_messages(recorded, world)}
        assessments = [
            each
            for summary in recorded.ranks.values()
            for hazard in summary.hazards
            if (each := self._assess(recorded, summary, hazard, lost))
        ]
        for each in sorted(assessments, key=lambda each: each.order):
            # One line that touches many buffers is one fault, and so is one buffer's many touches.
            keys: list[object] = [(each.cause, line) for line in _lines(each.hazard)]
            keys.append((each.hazard.op.rank, each.hazard.op.index))
            fault = next((faults[key] for key in keys if key in faults), [])
            fault.append(each)
            for key in keys:
                faults.setdefault(key, fault)
        distinct = {id(fault): fault for fault in faults.values()}.values()
        return [_caused_by_exception(recorded, world, f) or _finding(world, f) for f in distinct]

    def _assess(
        self,
        recorded: RecordedWorld,
        summary: RankSummary,
        hazard: Hazard,
        lost: set[tuple[int, LaneKey]],
    ) -> _Assessment | None:
        op = hazard.op
        group = recorded.groups.get(op.group)
        if not traits_of(op.backend).communicates or (group and len(group.ranks) == 1):
            return None
        if hazard.kind == "dropped":
            if followed_a_failure(summary, hazard):
                return None
            return _dropped(hazard, (op.rank, lane_of(op)) in lost)
        if hazard.dropped:
            used = hazard.kind == "read" or op.kind != "send"
            text = "Nothing made the result ready before it was used."
            return _Assessment(hazard, "async.unwaited", "error", "likely", text) if used else None
        if hazard.kind == "read":
            text = "The values read depend on timing."
            return _Assessment(hazard, "async.read-before-wait", "error", _certainty(hazard), text)
        if _is_second_receive(hazard):
            return _received_twice(hazard)
        if hazard.answer and self._was_delivered(recorded, hazard.op, hazard.answer):
            return None
        return _Assessment(hazard, "async.buffer-modified", *_modified(summary, hazard))

    def _was_delivered(self, recorded: RecordedWorld, send: Op, answer: Op) -> bool:
        """Tell whether the receiver had the message before it took its part in `answer`."""
        key, peer = (send.rank, send.index), send.peer
        if key not in self._delivered and peer is not None and peer in recorded.ranks:
            receiving = LaneKey(send.group, "recv", send.rank, send.lane_tag)
            answering = LaneKey(answer.group, "send", send.rank, answer.lane_tag)
            seqs = {
                receiving: send.seq,
                answering if answer.is_p2p else lane_of(answer): answer.seq,
            }
            after = {lane: (seq or 1) - 1 for lane, seq in seqs.items()}
            ops, finished = self._fetch(recorded.nodes[peer], recorded.ranks[peer], after)
            theirs = {lane_of(op): op.index for op in ops if seqs[lane_of(op)] == op.seq}
            received = finished.get(theirs.pop(receiving, -1))
            if theirs or recorded.ranks[peer].ending:
                answered = min(theirs.values(), default=-1)
                self._delivered[key] = received is not None and received < answered
            elif not answer.is_p2p and peer not in recorded.groups[answer.group].ranks:
                self._delivered[key] = False
        # Until the receiver's records are in, say nothing that may have to be taken back.
        return self._delivered.get(key, peer in recorded.ranks)


def lost_messages(recorded: RecordedWorld, world: World) -> Iterator[Op]:
    """Yield the dropped sends and receives for which their peers are still waiting."""
    for rank, state in world.ranks.items():
        summary = recorded.ranks[rank]
        has_waited = summary.is_sampled and summary.waited_s >= _LOST_AFTER_S
        for op in state.blocked_in:
            partner = recorded.partner_lane(rank, lane_of(op)) if op.is_p2p else None
            is_stuck = (has_waited or op.state == "failed") and not _runs_ahead(op)
            if is_stuck and partner and partner.dropped and partner.count >= (op.seq or 0):
                other = recorded.ranks[op.peer or 0]  # it may only just have done its part
                if other.ending or other.has_left or other.quiet_s >= _LOST_AFTER_S:
                    yield partner.dropped
        # A message whose receive was dropped also blocks all that follows it on its connection.
        stuck = {op.group for op in state.blocked_in if has_waited and not _runs_ahead(op)}
        for hazard in summary.hazards:
            op = hazard.op
            if (hazard.kind, op.kind) == ("dropped", "recv") and op.group in stuck:
                sender = recorded.partner_lane(rank, lane_of(op))
                if sender and sender.count >= (op.seq or 0) and not hazard.others_completed:
                    yield op


def _runs_ahead(op: Op) -> bool:
    return traits_of(op.backend).runs_ahead


def followed_a_failure(summary: RankSummary, hazard: Hazard) -> bool:
    """Tell whether a handle went with an error that has a finding of its own, or is a symptom."""
    if hazard.error and hazard.error.from_peers:
        return True
    if (failure := summary.failure) is None:
        return False
    if hazard.error:
        return hazard.error.frames[:1] == failure.frames[:1]
    return not hazard.frames or hazard.frames[0] in failure.frames  # as Python ended, or unwound


def _was_issued_by_torch(op: Op) -> bool:
    """Tell whether the job called a part of torch, such as Join, that made the call for it."""
    torch_frames = takewhile(lambda frame: owner(frame.file) >= TORCH, op.frames)
    files = [frame.file for frame in torch_frames if owner(frame.file) == TORCH][-1:]
    return any("/torch/distributed/" in file and not file.endswith(_PLAIN_CALLS) for file in files)


def _dropped(hazard: Hazard, is_lost: bool) -> _Assessment | None:
    op, cause = hazard.op, "async.unwaited"
    if hazard.covered:
        return _Assessment(hazard, cause, "warning", "proven", "--protect covered it.")
    if is_lost:
        return _Assessment(
            hazard, cause, "error", "proven", "On Gloo that cancels it: the data is lost."
        )
    if not hazard.frames or owner(hazard.frames[0].file) >= TORCH:
        return None  # torch hands some handles to C++, which then owns them
    if not op.is_p2p and _was_issued_by_torch(op):
        return None  # it still runs, and its tensor is torch's own
    if _runs_ahead(op):
        text = "NCCL still runs it, but nothing orders its result before later work."
        return None if op.kind == "send" else _Assessment(hazard, cause, "note", "possible", text)
    if op.kind == "recv" and not hazard.others_completed:
        text = "On Gloo that cancels it: the message is thrown away."
        return _Assessment(hazard, cause, "error", "likely", text)
    if op.is_p2p:
        text = "On Gloo that cancels it whenever the other rank is slower."
        return _Assessment(hazard, cause, "warning", "likely", text)
    text = "Its result may be used before it is ready; --strict would tell."
    return _Assessment(hazard, cause, "warning", "possible", text)


def _is_second_receive(hazard: Hazard) -> bool:
    return hazard.op.kind == "recv" and any(
        frame.function in ("recv", "irecv") and owner(frame.file) == TORCH
        for frame in hazard.frames[:1]
    )


def _received_twice(hazard: Hazard) -> _Assessment | None:
    """Only the buffer's own contents suffer, and nobody reads those of a handshake."""
    if _was_issued_by_torch(hazard.op):
        return None  # pipelining connects its stages so
    text = "Which message it ends up holding depends on timing."
    if sum(tensor.numel for tensor in own_tensors(hazard.op)) <= 1:
        return _Assessment(hazard, "async.buffer-modified", "warning", "possible", text)
    return _Assessment(hazard, "async.buffer-modified", "error", "likely", text)


def _modified(summary: RankSummary, hazard: Hazard) -> tuple[Severity, Certainty, str]:
    op = hazard.op
    if hazard.covered:
        return "warning", "proven", "--protect covered it: a private copy was sent."
    if hazard.kind == "swapped" and op.kind == "send":
        return "warning", "possible", "Only another reference kept the old memory alive."
    if not _runs_ahead(op):
        what = "the buffer ends up holding" if op.kind == "recv" else "the other ranks get"
        return "error", _certainty(hazard), f"What {what} depends on timing."
    if hazard.kind == "written":
        if hazard.frames:
            return "error", "likely", "The write races with NCCL's stream."
        text = "It races with NCCL, unless the device was synchronised first."
        return "warning", "possible", text
    if op.is_p2p and (consequence := early_reuse(summary.variables)):
        return "error", "likely", consequence
    return "warning", "proven", "Stock NCCL keeps the memory until it is done; others do not."


def _certainty(hazard: Hazard) -> Certainty:
    """Once another operation has completed, the job may have known that this one had too."""
    return "likely" if hazard.others_completed else "proven"


def _lines(hazard: Hazard) -> list[tuple[str, int]]:
    stacks = (hazard.op.frames, hazard.frames if hazard.kind != "dropped" else ())
    lines = [frame for frames in stacks for frame in user_frames(frames)[-1:]]
    return [(frame.file, frame.line) for frame in lines] or [("", 0)]


def _label(hazard: Hazard) -> str:
    return f"{hazard.kind.replace('swapped', 'replaced')} here"


def _sites(frames: tuple[Frame, ...], rank: int, label: str) -> tuple[Site, ...]:
    """Put the innermost line first, even inside a framework: it is the one to change."""
    lines = user_frames(frames)[::-1]
    return tuple(frame.site(rank, "" if n else label) for n, frame in enumerate(lines))


def _caused_by_exception(
    recorded: RecordedWorld, world: World, assessments: list[_Assessment]
) -> Finding | None:
    """Where an exception unwound past the wait, the lost handle is only its consequence."""
    first = assessments[0]
    error = first.hazard.error
    if error is None or first.hazard.kind != "dropped":
        return None
    ranks = {each.hazard.op.rank for each in assessments if each.hazard.error}
    summaries = [recorded.ranks[rank] for rank in sorted(ranks, key=first.hazard.op.rank.__ne__)]
    finding = skipped_wait(world, summaries, error, first.hazard.op)
    return replace(finding, severity=first.severity, context=(first.consequence,))


def _finding(world: World, assessments: list[_Assessment]) -> Finding:
    first = assessments[0]
    hazard, op = first.hazard, first.hazard.op
    ranks = tuple(sorted({r.hazard.op.rank for r in assessments if r.severity == first.severity}))
    call = {"send": "a send", "recv": "a receive"}.get(op.kind, f"an async {op.kind}")
    if hazard.kind == "dropped":
        summary = f"{name_ranks(ranks, 'drops', 'drop')} the handle of {call} without wait()"
    elif hazard.dropped:
        summary = f"{name_ranks(ranks, 'uses', 'use')} the result of {call} never waited for"
    else:
        what = "result" if hazard.kind == "read" else "buffer"
        summary = (
            f"{name_ranks(ranks, *_VERBS[hazard.kind])} the {what} of {call} before its wait()"
        )
    fix = _KEEP_HANDLE
    if first.cause != "async.unwaited":
        fix = "Call wait() on the handle before that line."
        if op.kind == "send" and not hazard.covered:
            fix += " Until then, `commsan run --protect` sends a private copy."
    label = _label(hazard)
    touched = _sites(hazard.frames, op.rank, label)
    issued = _sites(op.frames, op.rank, "issued here")
    site = issued[0] if issued else None
    sides = [Side(ranks=(op.rank,), action=operation(op), payload=payload(op), site=site)]
    if touched:
        sides.append(Side(ranks=(op.rank,), action=label.removesuffix(" here"), site=touched[0]))
    others = [
        _sites(r.hazard.frames, r.hazard.op.rank, _label(r.hazard))[:1] for r in assessments[1:]
    ]
    theirs = [frame for frame in hazard.frames if owner(frame.file) < TORCH]
    in_helper = {frame.function for frame in theirs[:1]} - {f.function for f in op.frames}
    callers = [frame.site(op.rank, "called from here") for frame in theirs[1:2] if in_helper]
    unseen = () if touched else ("The line that touched it was not seen; --strict sees more.",)
    return Finding(
        cause=first.cause,
        severity=first.severity,
        certainty=first.certainty,
        summary=summary,
        ranks=ranks,
        hosts=hosts_of(world, ranks),
        context=(location(world, op), first.consequence, *unseen),
        sides=tuple(sides),
        sites=distinct_sites(
            [*touched[:1], *issued[:1], *callers, *touched[1:], *issued[1:], *sum(others, ())]
        )[:6],
        fix=(fix,),
        fallout=hang_fallout(world, ranks) if hazard.kind == "dropped" else (),
        attempt=world.attempt,
        step=op.step or None,
    )
