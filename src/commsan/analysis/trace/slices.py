"""Draws one rank: its steps, its calls, its waits, and where its main thread was in between."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from commsan.analysis import describe
from commsan.analysis.trace.arrows import Arrow
from commsan.analysis.trace.excerpt import Excerpt
from commsan.analysis.trace.rows import packed, place_arrivals
from commsan.model.frames import Frame, outside_torch, user_frames
from commsan.model.lanes import owning_group
from commsan.model.ops import ANY_SOURCE, ROOTED, Op
from commsan.model.sampling import SAMPLE_PERIOD_S
from commsan.model.trace import Category, Row, Slice
from commsan.model.tracks import TimedCall
from commsan.model.words import counted, listed

_Details = dict[str, str | int]

_SAMPLE_NS = int(SAMPLE_PERIOD_S * 1e9)
_ENDINGS = {"terminated": "ended by SIGTERM", "moved-on": "left this world"}


class RankPicture:
    """`origin` is the time of the trace's start, by the common clock."""

    def __init__(self, excerpt: Excerpt, origin: int, arrows: Mapping[int, Arrow]) -> None:
        self._excerpt, self._origin, self._arrows = excerpt, origin, arrows
        self._zero = origin + (excerpt.offset or 0)
        self._described: dict[tuple[int, int], tuple[str, _Details]] = {}
        self._sent_at: dict[int, int] = {}  # by the number of an arrow that arrives here
        summary = excerpt.summary
        self._world = excerpt.world.world({})
        # Only a state has the text of lines, and the files may have changed since.
        stacks = [op.frames for op in summary.recent] + [each.frames for each in summary.threads]
        self._code = {(f.file, f.line): f.code for frames in stacks for f in frames if f.code}

    def rows(self) -> list[Row]:
        excerpt = self._excerpt
        own = [call for call in excerpt.calls if not call.is_background]
        others = [call for call in excerpt.calls if call.is_background]
        waits = list(self._waits(own, is_one_thread=True))
        whose = " on the host" * excerpt.runs_ahead
        calls = packed(f"calls{whose}", map(self._call, own))
        other_calls = packed("other threads' calls", map(self._call, others))
        late = place_arrivals([*calls, *other_calls], self._sent_at)
        return [
            # Perfetto gives all steps one colour, so in one row they would run together.
            *packed("steps", (*self._steps(parity=1), *self._marks())),
            *packed("steps (2)", self._steps(parity=0)),
            *packed("stack samples", self._samples(waits)),
            *packed(f"waits{whose}", (self._wait(*each) for each in waits)),
            *calls,
            *packed("messages sent later", late),
            *packed("other threads' waits", (self._wait(*each) for each in self._waits(others))),
            *other_calls,
        ]

    def _slice(
        self, category: Category, name: str, start: int, end: int, details: _Details
    ) -> Slice:
        first, last = (start - self._zero) // 1000, (end - self._zero) // 1000
        return Slice(category, name, first, max(last, first + 1), details)

    def _steps(self, parity: int) -> Iterator[Slice]:
        for each in self._excerpt.steps:
            if each.number % 2 == parity and (each.is_step or each.end > each.start):
                category: Category = "step" if each.is_step else "mark"
                yield self._slice(category, each.name, each.start, each.end, {"step": each.number})

    def _marks(self) -> Iterator[Slice]:
        excerpt, summary = self._excerpt, self._excerpt.summary
        for start, end in excerpt.breaks:
            yield self._slice("mark", "no records", start, end, {})
        if not excerpt.end or (excerpt.steps and excerpt.steps[-1].end < excerpt.end):
            return
        name, details = "last seen", _Details()
        if summary.stopped_for:
            name = "stopped by commsan"
        elif summary.ending:
            name = _ENDINGS.get(summary.ending.how, summary.ending.how)
            details = {"signal": summary.ending.detail} if summary.ending.detail else {}
        if failure := summary.failure:
            name = f"raised {failure.type}"
            details |= {"error": failure.message, **self._place(failure.frames)}
        moment = self._slice("mark", name, excerpt.end, excerpt.end, details)
        yield replace(moment, end=moment.start)

    def _call(self, call: TimedCall) -> Slice:
        name, details = self._describe(call)
        details, end = {**details, "seq": call.seq} if call.seq else {**details}, call.ended
        if id(call) in self._excerpt.unfinished:
            summary, end = self._excerpt.summary, self._excerpt.end
            is_over = summary.ending or summary.stopped_for
            state = "never finished" if is_over else "not finished when last seen"
            name += " (unfinished)"
            details["state"] = f"{state}; the host had queued it" if call.ended else state
        elif call.failed:
            name, details["state"], end = f"{name} (failed)", "failed", call.failed
        elif not call.ended:
            details["state"] = "issued; no wait for it was seen"
        drawn = self._slice("call", name, call.issued, end, details)
        if arrow := self._arrows.get(id(call)):
            if call.op.kind == "send":
                drawn.sends = arrow.number
            else:
                drawn.receives = arrow.number
                self._sent_at[arrow.number] = (arrow.sent - self._origin) // 1000
        return drawn

    def _waits(
        self, calls: Sequence[TimedCall], is_one_thread: bool = False
    ) -> Iterator[tuple[int, int, list[TimedCall]]]:
        """Yield each wait's start, end and calls, in the order of their ends."""
        by_end: dict[int, list[TimedCall]] = defaultdict(list)
        for call in calls:
            is_open = id(call) in self._excerpt.unfinished and not call.ended
            if end := self._excerpt.end if is_open else call.ended or call.failed:
                by_end[end].append(call)
        # Where a wait's start is not recorded, it came after whatever its thread did last.
        active = sorted([0, *by_end, *(call.issued for call in calls)]) if is_one_thread else [0]
        for end, ending in sorted(by_end.items()):
            began = min(call.wait_began or call.issued for call in ending)
            began = max(began, active[bisect_left(active, end) - 1])
            if end - began >= 2000:
                yield began, end, ending

    def _wait(self, began: int, end: int, calls: Sequence[TimedCall]) -> Slice:
        name, details = self._describe(calls[0])
        name = name if len(calls) == 1 else counted(len(calls), "call")
        numbered = (describe.operation(replace(c.op, seq=c.seq or None)) for c in calls)
        shown: _Details = {"for": listed(numbered)}
        shown |= {key: details[key] for key in ("group", "source") if key in details}
        return self._slice("wait", f"wait for {name}", began, end, shown)

    def _samples(self, waits: Sequence[tuple[int, int, object]]) -> Iterator[Slice]:
        """Let a sample stand for the time around it, up to the next wait or end of a step."""
        excerpt = self._excerpt
        edges = [time for began, end, _ in waits for time in (began, end)]
        edges += [time for each in excerpt.steps for time in (each.start, each.end)]
        edges = sorted([excerpt.start, *edges, *filter(None, [excerpt.end])])
        wait_ends = [end for _, end, _ in waits]
        runs: list[tuple[int, int, tuple[Frame, ...], int]] = []
        for time, frames, *_ in sorted(excerpt.samples, key=lambda each: each.time):
            next_wait = bisect_left(wait_ends, time)
            if not frames or any(each[0] <= time for each in waits[next_wait : next_wait + 1]):
                continue
            at = bisect_left(edges, time)
            before, after = edges[max(at - 1, 0)], min(edges[at : at + 1], default=time)
            start, end = max(time - _SAMPLE_NS // 2, before), min(time + _SAMPLE_NS // 2, after)
            count = 1
            if runs and runs[-1][1] > max(start - _SAMPLE_NS, before) and runs[-1][2] == frames:
                start, _, _, count = runs.pop()
                count += 1
            runs.append((max(start, runs[-1][1]) if runs else start, end, frames, count))
        for start, end, frames, count in runs:
            best = user_frames(frames)[0]
            name = f"{best.function} ({best.file.rpartition('/')[2]}:{best.line})"
            stack = " > ".join(f"{f.function}:{f.line}" for f in outside_torch(frames))
            details = {**self._place(frames), "stack": stack, "samples": count}
            yield self._slice("stack", name, start, end, details)

    def _describe(self, call: TimedCall) -> tuple[str, _Details]:
        """Return the name and the details that like calls share."""
        key = id(call.op), id(call.frames)
        if key not in self._described:
            name = describe.operation(replace(call.op, seq=None))
            if self._excerpt.place_in(call.op) is not None:
                name = name.replace(" rank ", " member ")
            self._described[key] = name, self._arguments(call.op) | self._place(call.frames)
        return self._described[key]

    def _arguments(self, op: Op) -> _Details:
        group = describe.group_name(self._world, op.group)
        if self._excerpt.place_in(op) is not None:
            spanning = self._excerpt.groups[owning_group(op.group)]
            group = spanning.description or spanning.name
        found: dict[str, str | int | None] = {
            "kind": op.kind,
            "group": "" if describe.is_setup(group) else group,
            "backend": op.backend,
            "payload": describe.payload(op),
            "size": describe.size(op),
            "subject": op.subject,
            "reduce_op": op.reduce_op,
            "root" if op.kind in ROOTED else "peer": None if op.peer == ANY_SOURCE else op.peer,
            "tag": op.tag if op.tag > 0 else None,
        }
        return {key: value for key, value in found.items() if value is not None and value != ""}

    def _place(self, frames: Sequence[Frame]) -> _Details:
        details = _Details()
        for key, frame in zip(("source", "through"), user_frames(frames), strict=False):
            details[key] = f"{frame.file}:{frame.line}"
            if key == "source" and (code := self._code.get((frame.file, frame.line))):
                details["code"] = code.strip()
        return details
