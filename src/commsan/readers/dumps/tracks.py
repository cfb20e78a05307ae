"""The timed entries of one attempt's dumps as tracks, each by its own clock."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from commsan.model.backends import traits_of
from commsan.model.dumped import DumpTimes
from commsan.model.finding import Gap
from commsan.model.ops import Op, World
from commsan.model.tracks import TimedCall, Timeline, Track
from commsan.readers.dumps.host_waits import place_waits
from commsan.readers.dumps.messages import channel_of
from commsan.readers.dumps.pairing import number_messages
from commsan.readers.dumps.ranks import RankDump
from commsan.readers.dumps.timings import Timings
from commsan.readers.dumps.worlds import frames_of

_POLL_NS = {"watchdog": 10**8, "hook": 10**9}
_FEWEST_POLLS = 8
_STRETCHES = 8
_UNCHECKED = "so slowness was not looked for"
_USE_RUN = "Use commsan run."


class _Timed(NamedTuple):
    owner: RankDump
    timings: Timings

    @property
    def span_ns(self) -> int:
        return self.timings.noticed[-1] - self.timings.noticed[0]

    def index_at(self, before_end_ns: int) -> int:
        """Groups have a watchdog each, so the column is only nearly sorted, which is enough."""
        return bisect_left(self.timings.noticed, self.timings.noticed[-1] - before_end_ns)


def times_of(owners: Mapping[int, RankDump], world: World) -> DumpTimes | Gap | None:
    dump = next((each.dump for each in owners.values() if each.dump.backend), None)
    if dump is None or len(owners) < 2:
        return None
    traits = traits_of(dump.backend)
    timed = {r: _Timed(o, o.dump.timings) for r, o in owners.items() if o.dump.timings}
    if len(timed) < 2:
        remedy = "Set TORCH_NCCL_ENABLE_TIMING=1." if traits.has_watchdog else _USE_RUN
        if dump.active_only and traits.has_watchdog:
            remedy = "Set TORCH_NCCL_ENABLE_TIMING=1 and TORCH_INCLUDE_ONLY_ACTIVE=0."
        return Gap(summary=f"the dumps have no timings, {_UNCHECKED}", remedy=remedy)
    if any(_hides_waits(each.owner) for each in timed.values()):
        summary = f"the dumps do not show how long ranks waited for messages, {_UNCHECKED}"
        return Gap(summary=summary, remedy=_USE_RUN)
    poll_ns = _POLL_NS[dump.recorder or "watchdog"] if traits.runs_ahead else 0
    spans = sorted(each.span_ns for each in timed.values())
    span_ns = spans[len(spans) // 2]
    if span_ns < _FEWEST_POLLS * poll_ns:
        summary = f"the dumps' timings cover only {max(span_ns, 0) / 1e9:.1f} s, {_UNCHECKED}"
        return Gap(summary=summary, remedy="Raise TORCH_FR_BUFFER_SIZE, or dump later.")
    # Compare the ranks over a time that all but the most unusual rings cover.
    common_ns = min(span for span in spans if span >= span_ns // 16)
    groups: dict[str, Sequence[int]] = {key: group.ranks for key, group in world.groups.items()}
    messages = {pair for each in timed.values() for pair in _message_ends(each.owner)}
    hosts = dict.fromkeys(owners, "")
    empty = Timeline("device" if poll_ns else "host", {}, groups, hosts, messages, world.attempt)
    work = {rank: _work(each, common_ns) for rank, each in timed.items()}
    return DumpTimes(work, groups, messages, poll_ns, partial(_read, timed, empty, common_ns))


def _hides_waits(owner: RankDump) -> bool:
    """The hook gives a batch's messages no duration, and ends an `isend` on Gloo in its `wait`."""
    dump = owner.dump
    if dump.recorder != "hook" or not dump.messages:
        return False
    if traits_of(dump.backend).runs_ahead:
        return dump.has_untimed_messages
    stacks = (frames_of(dump.stacks[n]) for n in {dump.stack_column[at] for at in dump.messages})
    return not all(any(f.function in ("send", "recv") for f in stack[:2]) for stack in stacks)


def _message_ends(owner: RankDump) -> set[tuple[int, int]]:
    dump = owner.dump
    examples = dict(zip(map(dump.call_column.__getitem__, dump.messages), dump.messages))  # noqa: B905
    channels = filter(None, (channel_of(owner, position) for position in examples.values()))
    return {(channel.sender, channel.receiver) for channel in channels}


def _work(timed: _Timed, span_ns: int) -> list[float]:
    length_ns = span_ns // _STRETCHES
    edges = [timed.index_at(n * length_ns) for n in range(_STRETCHES, -1, -1)]
    took_ms, positions = timed.timings.took_ms[:], timed.timings.positions
    batches = timed.owner.dump.batches
    for at, batch in batches.items():  # whose members all show the one kernel's time
        if batches.get(at - 1) == batch and at in positions:
            took_ms[at - positions.start] = 0
    return [max(length_ns / 1e9 - sum(took_ms[a:b]) / 1e3, 0) for a, b in pairwise(edges)]


def _read(
    timed: Mapping[int, _Timed], empty: Timeline, span_ns: int, ranks: Sequence[int], most: int
) -> Timeline | Gap:
    chosen = {rank: timed[rank] for rank in ranks}
    numbers = number_messages({rank: each.owner for rank, each in chosen.items()})
    if numbers is None:
        summary = f"the dumps begin too late to pair sends with their receives, {_UNCHECKED}"
        return Gap(summary=summary, remedy="Raise TORCH_FR_BUFFER_SIZE.")
    while span_ns and most < sum(
        len(each.timings.noticed) - each.index_at(span_ns) for each in chosen.values()
    ):
        span_ns = span_ns * 9 // 10
    tracks = {}
    for rank, each in chosen.items():
        calls = _calls(each, each.index_at(span_ns), numbers[rank])
        if empty.source == "host":
            place_waits(calls)
        tracks[rank] = Track(rank=rank, clock=f"rank {rank}", calls=calls)
    return replace(empty, tracks=tracks)


def _calls(timed: _Timed, start: int, numbers: Mapping[int, int]) -> list[TimedCall]:
    owner, timings = timed
    dump, ops = owner.dump, dict[int, Op | None]()
    stacks = [frames_of(packed) for packed in dump.stacks]
    on_device = traits_of(dump.backend).runs_ahead
    calls = []
    columns = timings.positions[start:], timings.noticed[start:], timings.took_ms[start:]
    for at, ended, took_ms in zip(*columns, strict=True):
        if (index := dump.call_column[at]) not in ops:
            ops[index] = _template(owner, at)
        if op := ops[index]:
            seq, issued = numbers.get(at, 0) if op.is_p2p else dump.seqs[at], dump.times[at]
            began = ended - round(took_ms * 1e6) if on_device else issued
            calls.append(TimedCall(op, seq, stacks[dump.stack_column[at]], issued, began, ended))
    return calls


def _template(owner: RankDump, position: int) -> Op | None:
    """Return None in a group that was destroyed, or whose numbers pair nothing."""
    call = owner.dump.call(position)
    channel = channel_of(owner, position)
    if call.pg_id not in owner.keys or not (channel or call.pg_id in owner.dump.lanes):
        return None
    return Op(
        rank=owner.rank,
        index=0,
        group=owner.keys[call.pg_id],
        kind=call.kind,
        seq=None,
        inputs=call.inputs,
        outputs=call.outputs,
        peer=channel and (channel.receiver if call.kind == "send" else channel.sender),
        backend=call.backend,
    )
