"""Follows the ring that the NCCL plugin writes, and joins it to its process's own recording."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from commsan.model.backends import traits_of
from commsan.model.lanes import LaneKey, owning_group
from commsan.model.ops import ANY_SOURCE
from commsan.model.ranks import expand_runs
from commsan.model.recording import Communicator, NcclCalls, RankSummary, RecordedGroup
from commsan.readers.recording import limits
from commsan.readers.recording.history import Call, History
from commsan.readers.recording.lanes import Issue
from commsan.readers.recording.slots import Event
from commsan.recorder import format

_QUIET_S = 1.0  # by now the sampler has seen the threads since the last direct call
# The plugin leaves such calls to the Python recorder, which sees none without a world of torch's.
_NOT_REGISTERED = "process groups made outside torch.distributed's registry"


class _CommunicatorEvent(Struct, frozen=True):
    key: str
    name: str
    rank: int
    size: int
    busy_bit: int
    made_ns: int
    torch_ns: int  # of its first call that came through torch, or 0
    hides_graphs: bool = False
    counts_torchs: bool = False
    is_timed: bool = False


class NcclHistory(History):
    """Its summary says who the process is, and holds all its calls in `nccl`."""

    def __init__(self, name: str, read_source: bool = False) -> None:
        super().__init__(name, read_source)
        self.communicators: dict[str, _CommunicatorEvent] = {}
        self.is_extra = False  # it is one of several ranks in its process
        self.busy_bits = 0
        self.has_kernel_ring = False
        self._unlaunched: dict[int, str] = {}  # the groups of messages left to another thread

    def _on_event(self, event: Event) -> None:
        if event["event"] == "communicator":
            made = msgspec.convert(event, _CommunicatorEvent)
            limits.check_world(made.rank, made.size)
            self.communicators[made.key] = made
            self.has_kernel_ring |= made.is_timed
        elif event["event"] == "world":
            self.is_extra = event["is_extra"]
        super()._on_event(event)

    def _issue(self, call: Call, issue: Issue, is_native: bool) -> None:
        # NCCL takes a call once the last is launched, and drops a message to oneself in one buffer.
        for slot in [slot for slot, key in self._unlaunched.items() if key == issue.template.group]:
            self._finish(format.DONE, slot, issue.time)
        super()._issue(call, issue, is_native)

    def _finish(self, kind: int, slot: int, time: int) -> None:
        if kind == format.HANDED_OVER and slot in self._open:
            self._unlaunched[slot] = self._open[slot][0].template.group
        elif self._unlaunched:
            self._unlaunched.pop(slot, None)
        super()._finish(kind, slot, time)

    def _close(self, group: str) -> None:
        for slot, (issue, _) in list(self._open.items()):
            if issue.template.group == group and issue.template.peer == ANY_SOURCE:
                self._finish(format.DONE, slot, 0)
        super()._close(group)

    def _forget(self, group: str) -> None:
        super()._forget(group)
        self.communicators.pop(group, None)

    def summary(self, now_ns: int) -> RankSummary:
        whole, closed = super().summary(now_ns), set(self._closed)
        is_quiet = whole.quiet_s >= _QUIET_S
        calls = NcclCalls(
            recording=self.name,
            communicators=tuple(
                Communicator(
                    key=key,
                    name=each.name,
                    rank=each.rank,
                    size=each.size,
                    is_torchs=bool(each.torch_ns),
                    counts_torchs=each.counts_torchs,
                    hides_graphs=each.hides_graphs,
                    is_closed=key in closed,
                    is_busy=is_quiet and key not in closed and self._is_busy(each),
                )
                for key, each in self.communicators.items()
            ),
            position=whole.position,
            lanes=whole.lanes,
            recent=tuple(op for op in whole.recent if op.index not in self._unlaunched),
            # The counts lack a message until it is launched.
            uncounted={group: slot for slot, group in self._unlaunched.items()} | whole.uncounted,
        )
        return replace(
            whole,
            nccl=calls,
            waited_s=whole.quiet_s,
            lanes=(),
            recent=(),
            uncounted={},
            first_any_source=None,
            recorder="plugin",
        )

    def _is_busy(self, communicator: _CommunicatorEvent) -> bool:
        return communicator.busy_bit >= 0 and bool(self.busy_bits >> communicator.busy_bit & 1)


def joined(
    summary: RankSummary, history: History, plugins: RankSummary, plugins_history: NcclHistory
) -> RankSummary:
    """Add what the plugin has recorded of a process to what its Python recorder has."""
    calls = plugins.nccl
    if calls is None:
        return replace(summary, gaps=(*summary.gaps, *plugins.gaps))
    events = plugins_history.communicators
    names, seen = _named_by_adapters(history, events)
    began = history.first_calls() if any(each.torch_ns for each in events.values()) else {}
    groups = {group.key: group for group in summary.groups}
    communicators = tuple(
        replace(
            each,
            name=names.get(each.key) or each.name,
            group=_group_served(events.get(each.key), summary.rank, groups, began),
        )
        for each in calls.communicators
    )
    busy = [each.group for each in communicators if each.is_busy and each.group]
    unseen = [each for each in summary.unseen + plugins.unseen if each not in seen]
    has_own = any(traits_of(lane.backend).runs_ahead for lane in summary.lanes)
    if not has_own and any(each.is_torchs and not each.is_closed for each in communicators):
        unseen.append(_NOT_REGISTERED)
    summary = replace(
        summary,
        nccl=replace(calls, communicators=communicators),
        device_busy=tuple(sorted({*summary.device_busy, *(busy if summary.is_sampled else ())})),
        unseen=tuple(dict.fromkeys(unseen)),
        gaps=(*summary.gaps, *plugins.gaps),
        lost_records=summary.lost_records + plugins.lost_records,
    )
    return _as_quiet_as(summary, plugins.quiet_s) if calls.position >= 0 else summary


def _as_quiet_as(summary: RankSummary, quiet_s: float) -> RankSummary:
    """The Python recorder takes a rank that only calls NCCL directly for one at rest."""
    main_waits = any(thread.is_main and thread.waiting for thread in summary.threads)
    summary = replace(
        summary,
        quiet_s=min(summary.quiet_s, quiet_s),
        waited_s=summary.waited_s if main_waits else min(summary.waited_s, quiet_s),
    )
    if not summary.is_sampled and not main_waits and summary.quiet_s >= _QUIET_S:
        return replace(summary, waited_s=summary.quiet_s)  # NCCL's caller may hold the GIL
    if quiet_s >= _QUIET_S:
        return summary
    threads = summary.threads if any(thread.waiting for thread in summary.threads) else ()
    return replace(summary, is_sampled=False, is_idle=False, device_busy=(), threads=threads)


def _named_by_adapters(
    history: History, events: Mapping[str, _CommunicatorEvent]
) -> tuple[dict[str, str], set[str]]:
    """Return the communicators' names, and the traffic all of whose communicators were seen."""
    names, seen, missed = {}, set[str](), set[str]()
    for making in history.facts.communicators_made:
        span = range(making.began_ns, making.ended_ns + 1)
        keys = [key for key, each in events.items() if each.made_ns in span]
        names.update(dict.fromkeys(keys, making.name))
        (seen if keys else missed).add(making.traffic)
    return names, seen - missed


def _group_served(
    communicator: _CommunicatorEvent | None,
    rank: int,
    groups: Mapping[str, RecordedGroup],
    began: Mapping[LaneKey, tuple[int, str]],
) -> str:
    """A communicator's first call through torch is the first of some lane, recorded just before."""
    if communicator is None or not communicator.torch_ns:
        return ""
    earlier = [
        (time, lane)
        for lane, (time, backend) in began.items()
        if time <= communicator.torch_ns and traits_of(backend).runs_ahead
    ]
    if not earlier:
        return ""
    _, lane = max(earlier)
    group = groups.get(owning_group(lane.group))
    if group is None:
        return ""
    ranks, own = expand_runs(group.ranks), rank if group.member is None else group.member
    is_whole = len(ranks) == communicator.size and ranks[communicator.rank] == own
    return group.key if is_whole or (lane.direction and communicator.size == 2) else ""
