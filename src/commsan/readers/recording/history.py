"""Follows one rank's recording as it grows, and sums it up in bounded space."""

from collections import Counter, deque
from typing import Any

import msgspec
from msgspec.structs import replace

from commsan.model import digest
from commsan.model.backends import traits_of
from commsan.model.finding import Gap
from commsan.model.lanes import BATCH_TAG, CONNECT, owning_group
from commsan.model.ops import ANY_SOURCE, SYNCHRONISING, Op, OpState
from commsan.model.recording import (
    ANY_TAG,
    Hazard,
    IgnoredTimeout,
    Lane,
    LaneKey,
    RankSummary,
    RecordedException,
    RecordedGroup,
    RecordedThread,
    lane_of,
)
from commsan.readers.recording.fingerprints.log import FingerprintLog
from commsan.readers.recording.handlers import handler_of
from commsan.readers.recording.lanes import Issue, Tally
from commsan.readers.recording.slots import Decoder, Event, expand
from commsan.recorder import format

_RECENT, _OPEN_LIMIT, _KEPT_EVENTS = 12, 4096, 64
_CLOSED_GROUPS_KEPT = 128
_STATES: dict[int, OpState] = {format.DONE: "completed", format.FAILED: "failed"}

# What is the same for every call of one signature: template, tally, contract, balance, tag order.
_Plan = tuple[Op, Tally | None, int, int, Tally | None]


class History:
    def __init__(self, name: str, read_source: bool = False) -> None:
        self.decoder = Decoder(self._on_event, read_source)
        self.facts: dict[str, Any] = {"recording": name}  # the summary's fields that events set
        self.local_size = 0
        self.has_exited = self.is_superseded = False
        self._plans: dict[int, _Plan] = {}
        self._tallies: dict[LaneKey, Tally] = {}
        self._groups: dict[str, RecordedGroup] = {}
        self._open: dict[int, tuple[Issue, Tally | None]] = {}
        self._open_in: Counter[str] = Counter()  # by group
        self._overlaps: dict[str, bool] = {}
        self._closed: deque[str] = deque()
        self._any_source: dict[int, Issue] = {}
        self._recent: deque[Issue] = deque(maxlen=_RECENT)
        self._failed: deque[int] = deque(maxlen=_RECENT)
        self._batches: dict[int, int] = {}
        self._hazards: list[Hazard] = []
        self._handling: dict[int, RecordedException] = {}
        self._fingerprints = FingerprintLog()
        self._sample: Event = {}
        self._threads: tuple[RecordedThread, ...] = ()
        self._position = -1
        self._active_at = 0

    @property
    def has_rank(self) -> bool:
        return "rank" in self.facts

    def feed(self, first_slot: int, data: bytes) -> list[int]:
        """Take in slots, and return those among them that start a segment."""
        checkpoints = []
        for slot, kind, signature, stack, value, time in self.decoder.records(first_slot, data):
            if kind == format.CHECKPOINT:
                checkpoints.append(slot)
                self._plans.clear()
                self._active_at = self._active_at or time
                continue
            self._position, self._active_at = slot, time
            if kind > format.ISSUE_NATIVE:
                self._finish(kind, value, time)
            elif plan := self._plans.get(signature) or self._plan(signature):
                issue = plan[0], self.decoder.frames(stack), slot, value, time
                self._issue(plan, issue, kind == format.ISSUE_NATIVE)
        return checkpoints

    def note_loss(self, slots: int) -> None:
        self.facts["lost_records"] = self.facts.get("lost_records", 0) + slots
        self._open.clear()
        self._recent.clear()
        for key, tally in list(self._tallies.items()):
            tally.last = None
            if key[3] == ANY_TAG:
                tally.is_unordered = True

    def _plan(self, signature: int) -> _Plan | None:
        op = self.decoder.template(signature)
        if op is None:
            return None
        tally = order = None
        if op.peer != ANY_SOURCE:
            key = lane_of(op)
            tally = self._tallies.setdefault(key, Tally())
            tally.backend = op.backend
            if op.is_p2p:
                order = self._tallies.setdefault((*key[:3], ANY_TAG), Tally())
        balance = 0
        if op.kind == "all_to_all" and (group := self._groups.get(op.group)):
            own_rank = self.decoder.rank if group.member is None else group.member
            balance = digest.balance(op, expand(group.ranks).index(own_rank))
        plan = self._plans[signature] = op, tally, digest.contract(op), balance, order
        return plan

    def _issue(self, plan: _Plan, issue: Issue, is_native: bool) -> None:
        op, tally, contract, balance, order = plan
        self._recent.append(issue)
        self._open[issue[2]] = issue, tally
        self._overlaps[op.group] = self._open_in[op.group] > 0
        self._open_in[op.group] += 1
        if len(self._open) > _OPEN_LIMIT:
            self._open = dict(list(self._open.items())[-_OPEN_LIMIT // 2 :])
        if tally is None:
            if len(self._any_source) < _RECENT:
                self._any_source[issue[2]] = issue
            self.facts.setdefault("first_any_source", self.decoder.op(*issue))
            return
        tally.add(issue[3], contract, balance, issue[4])
        tally.last, tally.last_is_unwatched, tally.last_state = issue, is_native, "issued"
        if order:
            order.add(order.count + 1, 0 if op.tag == BATCH_TAG else op.tag, 0, 0)
            if self._any_source and op.kind == "recv":
                tally.is_unordered = True

    def _finish(self, kind: int, slot: int, time: int) -> None:
        issue, tally = self._open.get(slot) or (None, None)
        if issue is None:
            return
        if kind == format.HANDED_OVER:
            if tally and tally.last is issue:
                tally.last_is_unwatched = True
            if tally and not tally.with_future:
                tally.with_future = issue[3]
            return
        del self._open[slot]
        self._open_in[issue[0].group] -= 1
        if kind == format.FAILED:
            self._failed.append(slot)
        if tally is None or kind == format.REFUSED:
            self._any_source.pop(slot, None)
            if kind != format.FAILED and issue in self._recent:
                self._recent.remove(issue)  # it is issued again under its sender, or never was
            if tally and tally.last is issue:
                tally.take_back()
            return
        if tally.last is issue:
            tally.last_state = _STATES[kind]
        if kind == format.DONE:
            tally.finished = max(tally.finished, issue[3])
            if tally.with_future < issue[3]:
                tally.with_future = 0
            if issue[0].kind == CONNECT and issue in self._recent:
                self._recent.remove(issue)  # it is no call of the job's
            if issue[0].kind in SYNCHRONISING or issue[0].group == format.INIT_GROUP:
                tally.departure = issue[3], time

    def _on_event(self, event: Event) -> None:
        name, facts, frames = event["event"], self.facts, self.decoder.frames
        if name.startswith("fingerprint"):
            self._fingerprints.take(event, self.decoder)
        elif name in ("world", "settings"):
            facts.update({key: value for key, value in event.items() if key != "event"})
            facts["arguments"] = tuple(facts.get("arguments", ()))
        elif name == "process":
            facts.update({key: event[key] for key in ("pid", "restart", "max_restarts")})
            facts["host"] = event["node_name"] or event["host"]
            facts["pod"] = event["host"] if event["in_pod"] else ""
            self.local_size = event["local_size"]
        elif name == "group":
            self._groups[event["key"]] = msgspec.convert(event, RecordedGroup)
        elif name == "counts":
            for *key, count in event["lanes"]:
                tally = self._tallies.setdefault(tuple(key), Tally(count))
                if tally.count != count:
                    tally.restart(count)
        elif name == "sample":
            self._take_sample(event)
        elif name == "batch":
            kept = list(self._batches.items())[-_KEPT_EVENTS:]
            self._batches = dict(kept) | dict.fromkeys(event["ops"], event["ops"][0])
        elif name == "hazard":
            self._take_hazard(event)
        elif name == "handling":
            self._handling[event["op"]] = self._failure(event["error"])
            if len(self._handling) > _KEPT_EVENTS:
                del self._handling[next(iter(self._handling))]
        elif name in ("left", "exiting", "raised", "task_failed"):
            self._take_parting(event)
        elif name == "timeout_ignored":
            fields = {key: event[key] for key in ("group", "backend", "seconds")}
            ignored = IgnoredTimeout(frames=frames(event["stack"]), **fields)
            facts["ignored_timeouts"] = (*facts.get("ignored_timeouts", ()), ignored)
        elif name == "world_timeout":
            facts["world_timeout_s"] = event["seconds"]
        elif name == "unseen":
            facts["unseen"] = tuple(dict.fromkeys([*facts.get("unseen", ()), event["traffic"]]))
        elif name == "uncounted":
            facts["uncounted"] = {event["group"]: self._position, **facts.get("uncounted", {})}
        elif name == "gap":
            gap = Gap(summary=event["summary"], remedy=event["remedy"])
            facts["gaps"] = tuple(dict.fromkeys([*facts.get("gaps", ()), gap]))
        elif name == "timed_out":
            facts["timed_out"] = event["op"]
        elif name == "closed":
            self._close(event["group"])
        elif name == "destroyed":
            facts["is_leaving"] = False
        elif name == "broken":
            facts["broken"] = event["reason"]
        self.has_exited |= name == "exited"
        self.is_superseded |= name == "superseded"

    def _close(self, group: str) -> None:
        """Nothing waits in a group once it is gone, and a job may make a new one in each step."""
        self._closed.append(group)
        oldest = self._closed.popleft() if len(self._closed) > _CLOSED_GROUPS_KEPT else None
        for key, tally in list(self._tallies.items()):
            if owning_group(key[0]) == group:
                tally.last, tally.with_future = None, 0
            elif owning_group(key[0]) == oldest:
                del self._tallies[key]
                self._open_in.pop(key[0], None)
                self._overlaps.pop(key[0], None)
        self._groups.pop(oldest or "", None)

    def _take_sample(self, event: Event) -> None:
        self._sample = event
        self._threads = tuple(
            RecordedThread(
                is_main=thread["main"],
                frames=self.decoder.frames(thread["stack"]),
                waiting=tuple(filter(None, map(self.decoder.referred, thread["waiting"]))),
                may_time_out=thread["may_time_out"],
                is_native=thread.get("native", False),
                handler=handler_of(self.decoder.whole_stack(thread["stack"])),
            )
            for thread in event["threads"]
        )

    def _take_hazard(self, event: Event) -> None:
        op = self.decoder.referred(event["op"])
        if op is None:
            return
        flags = {key: event[key] for key in ("kind", "dropped", "covered", "others_completed")}
        frames, answer = self.decoder.frames(event["stack"]), self.decoder.referred(event["answer"])
        error = self._failure(event["error"]) if event.get("error") else None
        hazard = Hazard(op=op, frames=frames, answer=answer, error=error, **flags)
        if len(self._hazards) < _KEPT_EVENTS * (1 if hazard.kind == "dropped" else 2):
            self._hazards.append(hazard)
        tally = self._tallies.get(lane_of(op))
        if tally and hazard.kind == "dropped" and not hazard.covered:
            tally.dropped = tally.dropped or op

    def _take_parting(self, event: Event) -> None:
        facts = self.facts
        if event["event"] == "left":
            facts["has_left"], facts["is_leaving"] = True, event.get("is_waiting", False)
        elif event["event"] == "exiting":
            facts["exit_code"] = event["code"]
        if "stack" in event and (event["event"] == "left" or not facts.get("has_left")):
            facts["exit_frames"] = self.decoder.frames(event["stack"])
        if event["error"] and event["error"]["type"] != "SystemExit":
            failure = self._failure(event["error"])
            if event["event"] in ("left", "task_failed"):  # the job may yet catch it
                self._handling[self._position + 1] = failure
            elif "failure" not in facts:
                facts["failure"] = failure

    def _failure(self, described: Event) -> RecordedException:
        fields = {key: described[key] for key in ("type", "message", "from_peers")}
        return RecordedException(frames=self.decoder.frames(described["stack"]), **fields)

    def summary(self, now_ns: int) -> RankSummary:
        """`now_ns` is by the monotonic clock of the rank's host."""
        is_sampled = self._sample.get("after") == self._position
        threads = tuple(
            replace(thread, waiting=tuple(self._still_open(thread.waiting)))
            for thread in self._threads
        )
        waited = [op.index for thread in threads for op in thread.waiting]
        # A thread that listens while the main one works is no stall.
        held = [op.index for thread in threads if thread.is_main for op in thread.waiting]
        since = self._open[held[0]][0][4] if held else now_ns
        if is_sampled or self.has_exited:
            since = self._active_at
        busy = tuple(self._sample["device_busy"]) if is_sampled else ()
        issues = {issue[2]: issue for issue in (*self._any_source.values(), *self._recent)}
        return RankSummary(
            **self.facts,
            position=self._position,
            quiet_s=max(now_ns - self._active_at, 0) / 1e9,
            waited_s=max(now_ns - since, 0) / 1e9,
            is_sampled=is_sampled,
            is_idle=is_sampled and self._sample["idle"],
            groups=tuple(self._groups.values()),
            lanes=tuple(self._lane(key, tally) for key, tally in self._tallies.items()),
            recent=tuple(self._op(issues[slot]) for slot in sorted(issues)),
            threads=threads if is_sampled or waited else (),
            device_busy=busy,
            overlapping=tuple(group for group in busy if self._overlaps.get(group)),
            device_bytes=self._sample.get("device_bytes"),
            hazards=tuple(self._hazards),
            handling=dict(self._handling),
            fingerprints=self._fingerprints.summary(),
        )

    def _still_open(self, ops: tuple[Op, ...]) -> list[Op]:
        return [self._op(self._open[op.index][0]) for op in ops if op.index in self._open]

    def _op(self, issue: Issue) -> Op:
        slot, members = issue[2], issue[0].members
        state: OpState = "issued" if slot in self._open else "completed"
        return replace(
            self.decoder.op(*issue),
            state="failed" if slot in self._failed else state,
            batch=self._batches.get(slot),
            members=None if members and len(members) == self.facts["size"] else members,
        )

    def _lane(self, key: LaneKey, tally: Tally) -> Lane:
        marks, offset, last = tally.marks(), self.decoder.clock_offset_ns, tally.last
        has_finished = tally.last_state == "completed" and not traits_of(tally.backend).runs_ahead
        departure = tally.departure
        return Lane(
            key=key,
            count=tally.count,
            finished=tally.finished,
            digests={place: value for place, value, _, _ in marks},
            balances={place: value for place, _, value, _ in marks if value},
            arrivals={}
            if key[1]
            else {m[0]: m[3] + offset for m in (*tally.around_pauses, *tally.dense)},
            departure=departure and (departure[0], departure[1] + offset),
            backend=tally.backend,
            last=self._op(last) if last and not has_finished else None,
            last_is_unwatched=tally.last_is_unwatched,
            with_future=tally.with_future,
            dropped=tally.dropped,
            is_unordered=tally.is_unordered,
        )
