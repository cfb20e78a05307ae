"""Follows one rank's recording as it grows, and sums it up in bounded space."""

from collections import defaultdict, deque

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from commsan.model import digest
from commsan.model.backends import LIBNCCL, traits_of
from commsan.model.frames import Frame
from commsan.model.lanes import BATCH_TAG, CONNECT, LaneKey, owning_group
from commsan.model.ops import ANY_SOURCE, CARRYING, Op, OpState
from commsan.model.python_source import as_of
from commsan.model.ranks import expand_runs
from commsan.model.recording import (
    ANY_TAG,
    CLOSED_GROUPS_KEPT,
    Hazard,
    Lane,
    RankSummary,
    RecordedException,
    RecordedGroup,
    RecordedThread,
    lane_of,
)
from commsan.readers.python_source import read_python
from commsan.readers.recording.facts import RankFacts
from commsan.readers.recording.fingerprints.log import FingerprintLog
from commsan.readers.recording.lanes import Issue, LaneTotals
from commsan.readers.recording.misuses.log import MisuseLog
from commsan.readers.recording.pace import PaceReader
from commsan.readers.recording.replicas import ReplicaLog
from commsan.readers.recording.slots import Decoder, Event, lane_counts
from commsan.readers.recording.steps import StepLog
from commsan.readers.recording.threads import threads_of
from commsan.readers.recording.unreduced import is_ddps_own
from commsan.readers.recording.waits import wait_began
from commsan.readers.recording.workers import WorkerLog
from commsan.recorder import format

_RECENT, _OPEN_LIMIT, _KEPT_EVENTS = 12, 4096, 64
_STATES: dict[int, OpState] = {format.DONE: "completed", format.FAILED: "failed"}


class _Signature(Struct, frozen=True, gc=False):
    """What is the same for every call of one signature."""

    template: Op
    hash: int
    balance: int
    elements: int  # of this rank's own tensors
    totals: LaneTotals | None  # None for a receive from any source
    tag_order: LaneTotals | None  # for a message: the lane of all tags between the two ranks
    has_site: bool  # its lines tell what it carries, as no subject does
    subject_hash: int = 0


class Call(Struct, frozen=True, gc=False):
    """What is the same for every call of one signature from one stack."""

    signature: _Signature
    frames: tuple[Frame, ...]
    lines: int
    is_in_ddp: bool


class History:
    """Turns a rank's slots, as they arrive, into the RankSummary that its node publishes."""

    def __init__(self, name: str, read_source: bool = False) -> None:
        self.decoder = Decoder(self._on_event, read_source, self._on_time)
        self.name = name
        self.facts = RankFacts(self.decoder)
        self._signatures: dict[int, _Signature] = {}
        self._calls: dict[tuple[int, int], Call] = {}  # by signature and stack
        self._line_hashes: dict[int, int] = {}  # by stack
        self._totals: dict[LaneKey, LaneTotals] = {}
        self._groups: dict[str, RecordedGroup] = {}
        self._open: dict[int, tuple[Issue, LaneTotals | None]] = {}  # unfinished, by slot
        self._open_in: dict[str, int] = defaultdict(int)  # by group
        self._overlaps: dict[str, bool] = {}
        self._closed: deque[str] = deque()
        self._any_source: dict[int, Issue] = {}
        self._recent: deque[Issue] = deque(maxlen=_RECENT)
        self._failed: deque[int] = deque(maxlen=_RECENT)
        self._batches: dict[int, int] = {}
        self._hazards: list[Hazard] = []
        self._misuses = MisuseLog(lambda file: as_of(read_python, self._began_ns)(file))
        self._handling: dict[int, RecordedException] = {}
        self._fingerprints = FingerprintLog()
        self._replicas = ReplicaLog()
        self._steps = StepLog(self.decoder)
        self.pace = PaceReader(self.decoder)
        self._worker = WorkerLog(self.decoder)
        self._sample: Event = {}
        self._threads: tuple[RecordedThread, ...] = ()
        self._first_any_source: Op | None = None
        self._timed_out: int | None = None
        self._lost_records = 0
        self._position = -1
        self._leaving_since = 0
        self.active_at = self.began_at = 0
        self.news = 0  # counts the records that are neither a call that went well nor a step

    def feed(self, first_slot: int, data: bytes) -> list[int]:
        """Take in slots, and return those among them that start a segment."""
        checkpoints = []
        for slot, kind, signature, stack, value, time in self.decoder.records(first_slot, data):
            if kind == format.CHECKPOINT:
                checkpoints.append(slot)
                for cache in (self._signatures, self._calls, self._line_hashes):
                    cache.clear()
                self.active_at, self.began_at = self.active_at or time, self.began_at or time
                continue
            if kind == format.DONE:
                self.pace.log.add_wait(time - wait_began(stack, self.active_at, time))
            self._position, self.active_at = slot, time
            if kind > format.ISSUE_NATIVE:
                self._finish(kind, value, time)
            elif call := self._calls.get((signature, stack)) or self._define_call(signature, stack):
                step = self.decoder.step
                issue = Issue(slot, call.signature.template, call.frames, value, time, step)
                self._issue(call, issue, kind == format.ISSUE_NATIVE)
        return checkpoints

    @property
    def _began_ns(self) -> int:
        return self.began_at and self.began_at + self.decoder.clock_offset_ns

    def note_loss(self, slots: int) -> None:
        self._lost_records += slots
        self._open.clear()
        self._recent.clear()
        for key, totals in list(self._totals.items()):
            totals.last = None
            if key.tag == ANY_TAG:
                totals.is_unordered = True

    def _define_call(self, signature: int, stack: int) -> Call | None:
        known = self._signatures.get(signature) or self._define(signature)
        if known is None:
            return None
        frames = self.decoder.frames(stack)
        lines = self._line_hashes.get(stack) if known.has_site else 0
        if lines is None:
            lines = self._line_hashes[stack] = digest.lines_hash(frames)
        call = self._calls[signature, stack] = Call(known, frames, lines, is_ddps_own(frames))
        return call

    def _define(self, signature: int) -> _Signature | None:
        op = self.decoder.template(signature)
        if op is None:
            return None
        if signature > format.STAMP_MASK:
            return self._define_with_subject(signature, op)
        totals = order = None
        if op.peer != ANY_SOURCE:
            key = lane_of(op)
            totals = self._totals.setdefault(key, LaneTotals())
            totals.backend = op.backend
            if op.is_p2p:
                order = self._totals.setdefault(key._replace(tag=ANY_TAG), LaneTotals())
        balance = 0
        if op.kind == "all_to_all" and (group := self._groups.get(op.group)):
            own_rank = self.decoder.rank if group.member is None else group.member
            balance = digest.balance(op, expand_runs(group.ranks).index(own_rank))
        elements = sum(each.numel for each in op.inputs or op.outputs or ())
        self._signatures[signature] = _Signature(
            op, digest.signature_hash(op), balance, elements, totals, order, op.kind in CARRYING
        )
        return self._signatures[signature]

    def _define_with_subject(self, signature: int, op: Op) -> _Signature | None:
        plain = signature & format.STAMP_MASK
        known = self._signatures.get(plain) or self._define(plain)
        if known is None:
            return None
        self._signatures[signature] = replace(
            known,
            template=replace(op, identity=None),  # it would only make the published state larger
            subject_hash=digest.subject_hash(op.identity),
            has_site=known.has_site and not op.identity,
        )
        return self._signatures[signature]

    def _issue(self, call: Call, issue: Issue, is_native: bool) -> None:
        signature = call.signature
        op, totals, order = signature.template, signature.totals, signature.tag_order
        self._recent.append(issue)
        if is_native and call.is_in_ddp:
            self.pace.unseen.is_pending = True
        else:
            self._steps.unreduced.on_call(op, signature.elements)
        self._open[issue.slot] = issue, totals
        already_open = self._open_in[op.group]
        self._overlaps[op.group], self._open_in[op.group] = already_open > 0, already_open + 1
        if len(self._open) > _OPEN_LIMIT:
            self._open = dict(list(self._open.items())[-_OPEN_LIMIT // 2 :])
        if totals is None:
            if len(self._any_source) < _RECENT:
                self._any_source[issue.slot] = issue
            self._first_any_source = self._first_any_source or self.decoder.op(*astuple(issue))
            return
        subject = signature.subject_hash
        totals.add(issue.seq, signature.hash, signature.balance, call.lines, subject)
        totals.last, totals.last_is_unwatched, totals.last_state = issue, is_native, "issued"
        if issue.seq == 1:
            totals.began = issue.time
        if order:
            order.add(order.count + 1, 0 if op.tag == BATCH_TAG else op.tag, 0)
            if self._any_source and op.kind == "recv" and op.backend != LIBNCCL:
                totals.is_unordered = True

    def _finish(self, kind: int, slot: int, time: int) -> None:
        issue, totals = self._open.get(slot) or (None, None)
        if issue is None:
            return
        if kind == format.HANDED_OVER:
            self.pace.unseen.add_future()
            if totals and totals.last is issue:
                totals.last_is_unwatched = True
            if totals and not totals.with_future:
                totals.with_future = issue.seq
            return
        del self._open[slot]
        self._open_in[issue.template.group] -= 1
        if kind == format.FAILED:
            self._failed.append(slot)
            self.news += 1
        if totals is None or kind == format.REFUSED:
            self._any_source.pop(slot, None)
            if kind != format.FAILED and issue in self._recent:
                self._recent.remove(issue)  # it is issued again under its sender, or never was
            if totals and totals.last is issue:
                totals.undo_last()
            return
        if totals.last is issue:
            totals.last_state = _STATES[kind]
        if kind == format.DONE:
            op, seq = issue.template, issue.seq
            if totals.finished < seq:
                totals.finished = seq
            if totals.with_future < seq:
                totals.with_future = 0
            if op.kind == CONNECT and issue in self._recent:
                self._recent.remove(issue)  # the job did not call it itself
            if op.kind == CONNECT:
                totals.departure = seq, time + self.decoder.clock_offset_ns

    def _on_time(self, kind: int, flags: int, stack: int, value: int, time: int) -> None:
        self.pace.take_time(kind, flags, stack, value, time, self.active_at)

    def _on_event(self, event: Event) -> None:
        if event["event"] in ("step", "mark"):
            if event.get("kind") == "backward":
                self.pace.unseen.drop()
            self._steps.take(event)
            return
        if event["event"] == "request":
            self._worker.take(event)
            if "at" in event:  # the engine has got over whatever the last request raised
                self._handling.pop(self._position + 1, None)
            return
        if event["event"] in ("fingerprint", "fingerprint_scaler"):
            self.news += self._fingerprints.take(event, self.decoder)
            return
        self.news += 1
        match event["event"]:
            case "unreduced":
                self._steps.unreduced.take(event)
            case "check_training" | "weights" | "inputs":
                self._replicas.take(event)
            case "worker" | "dismissed":
                self._worker.take(event)
            case "world":
                self.pace.set_world_size(event["size"])
            case "group":
                self._groups[event["key"]] = msgspec.convert(event, RecordedGroup)
            case "closed":
                self._close(event["group"])
            case "counts":
                for key, count in lane_counts(event).items():
                    totals = self._totals.setdefault(key, LaneTotals(count))
                    if totals.count != count:
                        totals.restart(count)
            case "sample":
                self._sample, self._threads = event, threads_of(event, self.decoder)
            case "batch":
                kept = list(self._batches.items())[-_KEPT_EVENTS:]
                self._batches = dict(kept) | dict.fromkeys(event["ops"], event["ops"][0])
            case "hazard":
                self._take_hazard(event)
            case "misuse":
                self._misuses.take(event, self.decoder)
            case "timed_out":
                self._timed_out = event["op"]
            case "handling":
                self._handling[event["op"]] = self.decoder.exception(event["error"])
                if len(self._handling) > _KEPT_EVENTS:
                    del self._handling[next(iter(self._handling))]
            case "left" | "task_failed" if failure := self.decoder.failure_of(event):
                self._handling[self._position + 1] = failure  # the job may yet catch it
        self.facts.take(event, self._position)

    def _close(self, group: str) -> None:
        """Nothing waits in a group once it is gone, and a job may make a new one in each step."""
        self._closed.append(group)
        for key, totals in self._totals.items():
            if owning_group(key.group) == group:
                totals.last, totals.with_future = None, 0
        if len(self._closed) > CLOSED_GROUPS_KEPT:
            oldest = self._closed.popleft()
            if oldest != group:
                self._forget(oldest)

    def _forget(self, group: str) -> None:
        for key in [key for key in self._totals if owning_group(key.group) == group]:
            del self._totals[key]
            self._open_in.pop(key.group, None)
            self._overlaps.pop(key.group, None)
        self._groups.pop(group, None)

    def first_calls(self) -> dict[LaneKey, tuple[int, str]]:
        """Return when each lane's first call was issued, and its backend."""
        return {key: (each.began, each.backend) for key, each in self._totals.items() if each.began}

    def _take_hazard(self, event: Event) -> None:
        op = self.decoder.referenced_op(event["op"])
        if op is None:
            return
        if unfinished := self._open.get(op.index):
            op = replace(op, subject=unfinished[0].template.subject)
        flags = {key: event[key] for key in ("kind", "dropped", "covered", "others_completed")}
        frames = self.decoder.frames(event["stack"])
        answer = self.decoder.referenced_op(event["answer"])
        error = self.decoder.exception(event["error"]) if event.get("error") else None
        hazard = Hazard(op=op, frames=frames, answer=answer, error=error, **flags)
        if len(self._hazards) < _KEPT_EVENTS * (1 if hazard.kind == "dropped" else 2):
            self._hazards.append(hazard)
        totals = self._totals.get(lane_of(op))
        if totals and hazard.kind == "dropped" and not hazard.covered:
            totals.dropped = totals.dropped or op

    def summary(self, now_ns: int) -> RankSummary:
        """`now_ns` is by the monotonic clock of the rank's host."""
        is_sampled = self._sample.get("after") == self._position
        threads = tuple(
            replace(thread, waiting=tuple(self._still_open(thread.waiting)))
            for thread in self._threads
        )
        waited = [op.index for thread in threads for op in thread.waiting]
        # It is no stall if another thread waits while the main one works.
        main_waits = [op.index for thread in threads if thread.is_main for op in thread.waiting]
        since = now_ns
        if is_sampled or self.facts.has_exited:
            since = self.active_at
        elif main_waits:
            issue, _ = self._open[main_waits[0]]
            since = issue.time
        if self.facts.is_leaving:
            # The time that a rank spent at rest before it destroyed its groups was no wait.
            self._leaving_since = self._leaving_since or now_ns
            since = max(since, self._leaving_since)
        busy = tuple(self._sample["device_busy"]) if is_sampled else ()
        issues = {issue.slot: issue for issue in (*self._any_source.values(), *self._recent)}
        return replace(
            self.facts.summary(self.name),
            began_ns=self._began_ns,
            position=self._position,
            quiet_s=max(now_ns - self.active_at, 0) / 1e9,
            waited_s=max(now_ns - since, 0) / 1e9,
            is_sampled=is_sampled,
            is_idle=is_sampled and self._sample["idle"],
            groups=tuple(self._groups.values()),
            lanes=tuple(self._lane(key, totals) for key, totals in self._totals.items()),
            recent=tuple(self._op(issues[slot]) for slot in sorted(issues)),
            threads=threads if is_sampled or waited else (),
            device_busy=busy,
            overlapping=tuple(group for group in busy if self._overlaps.get(group)),
            device_bytes=self._sample.get("device_bytes"),
            first_any_source=self._first_any_source,
            timed_out=self._timed_out,
            lost_records=self._lost_records,
            hazards=tuple(self._hazards),
            misuses=tuple(self._misuses.kept),
            handling=dict(self._handling),
            fingerprints=self._fingerprints.summary(),
            replicas=self._replicas.summary(),
            steps=self._steps.summary(),
            worker=self._worker.summary(now_ns),
            pace=self.pace.summary(self.active_at - self.began_at),
        )

    def _still_open(self, ops: tuple[Op, ...]) -> list[Op]:
        found = filter(None, (self._open.get(op.index) for op in ops))
        return [self._op(issue) for issue, _ in found]

    def _op(self, issue: Issue) -> Op:
        slot, members = issue.slot, issue.template.members
        state: OpState = "issued" if slot in self._open else "completed"
        return replace(
            self.decoder.op(*astuple(issue)),
            state="failed" if slot in self._failed else state,
            batch=self._batches.get(slot),
            members=None if members and len(members) == self.facts.world.size else members,
        )

    def _lane(self, key: LaneKey, totals: LaneTotals) -> Lane:
        marks, last = totals.marks(), totals.last
        has_finished = totals.last_state == "completed" and not traits_of(totals.backend).runs_ahead
        sites = {mark.seq: (mark.lines, mark.subjects) for mark in marks}.values()
        packed = b"".join(digest.SITE_DIGESTS.pack(*each) for each in sites)
        return Lane(
            key=key,
            count=totals.count,
            finished=totals.finished,
            digests={mark.seq: mark.digest for mark in marks},
            balances={mark.seq: mark.balance for mark in marks if mark.balance},
            sites=packed if any(packed) else b"",
            departure=totals.departure,
            backend=totals.backend,
            last=self._op(last) if last and not has_finished else None,
            last_is_unwatched=totals.last_is_unwatched,
            with_future=totals.with_future,
            dropped=totals.dropped,
            is_unordered=totals.is_unordered,
        )
