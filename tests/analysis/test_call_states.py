"""What the timeline says of calls whose waits the recorder cannot see."""

import pytest
from msgspec.structs import replace

from commsan.analysis.recordings.call_states import CallStates
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.worlds import recorded_worlds
from commsan.model.ops import Op
from commsan.model.recording import Lane, NodeState, RankSummary, RecordedGroup, lane_of

GROUP = RecordedGroup(
    key="world", name="0", description="", ranks=((0, 2, 1),), backends={}, timeout_s=1
)
DONE, OPEN, UNSEEN = "completed", "issued", "unknown"


def reductions(*steps, **fields):
    """DDP's calls, one for each of `steps`."""
    return [
        {"kind": "all_reduce", "seq": seq, "step": step, **fields}
        for seq, step in enumerate(steps, 1)
    ]


def summary(rank, calls):
    usual = {"rank": rank, "group": "world", "backend": "gloo", "state": OPEN}
    ops = tuple(Op(index=index, **usual | call) for index, call in enumerate(calls))
    finished = max((op.seq for op in ops if op.state == DONE), default=0)
    lanes = {lane_of(op): Lane(key=lane_of(op), count=op.seq, finished=finished) for op in ops}
    place = {"recording": str(rank), "rank": rank, "size": 2, "address": "host:1"}
    return RankSummary(groups=(GROUP,), recent=ops, lanes=tuple(lanes.values()), **place)


def shown(first, second, *, blocked=(), stale=False, mismatched_at=None, **of_second):
    """Return both ranks' states. `blocked` are places in the first rank's calls."""
    ranks = summary(0, first), summary(1, second)
    (recorded,) = recorded_worlds([NodeState(node="n", run="", started_ns=0, ranks=ranks)])
    recorded.stale = {"n"} if stale else set()
    recorded.mismatched_at = {ranks[0].lanes[0].key: mismatched_at} if mismatched_at else {}
    world = world_of(recorded)
    held = tuple(world.ranks[0].ops[index] for index in blocked)
    world.ranks[0] = replace(world.ranks[0], blocked_in=held)
    world.ranks[1] = replace(world.ranks[1], **of_second)
    states = CallStates(recorded, world)
    return [[states.of(op) for op in world.ranks[rank].ops] for rank in (0, 1)]


def test_the_calls_of_earlier_steps_have_finished_and_the_last_steps_may_have():
    calls = reductions(1, 1, 2, 2)
    assert shown(calls, calls) == [[DONE, DONE, UNSEEN, UNSEEN]] * 2


def test_a_rank_that_ended_well_has_finished_them_all():
    assert shown(reductions(1, 2), reductions(1, 2), has_finished=True) == [[DONE, DONE]] * 2


def test_without_steps_a_later_wait_shows_that_they_finished():
    calls = [*reductions(0, 0), {"kind": "barrier", "seq": 3, "state": DONE}]
    assert shown(calls, calls) == [[DONE] * 3] * 2
    assert shown(calls[:2], calls[:2]) == [[UNSEEN] * 2] * 2


def test_a_call_between_steps_may_last_into_the_next():
    calls = [*reductions(1, is_after_step=True), {"kind": "all_reduce", "seq": 2, "step": 2}]
    assert shown(calls, calls) == [[UNSEEN] * 2] * 2


@pytest.mark.parametrize("blocked", [(), (3,)])
def test_every_call_that_a_rank_never_made_is_unfinished(blocked):
    states = shown(reductions(1, 1, 2, 2), reductions(1, 1), blocked=blocked, status="died")
    assert states == [[DONE, DONE, OPEN, OPEN], [DONE, DONE]]


def test_going_on_does_not_finish_a_call_that_a_rank_never_made():
    assert shown(reductions(1, 2, 3), reductions(1))[0] == [DONE, OPEN, OPEN]
    assert shown(reductions(1, 2, 3), reductions(1), stale=True)[0] == [DONE, UNSEEN, OPEN]


def test_calls_are_unfinished_from_a_mismatch_on():
    calls = reductions(1, 2, 2)
    assert shown(calls, calls, mismatched_at=2) == [[DONE, OPEN, OPEN]] * 2


def test_a_call_that_holds_or_fails_one_party_is_unfinished_for_all():
    calls = reductions(1, 2)
    assert shown(calls, calls, blocked=(1,)) == [[DONE, OPEN]] * 2
    assert shown(calls, calls, is_frozen=True) == [[DONE, OPEN]] * 2
    failed = [calls[0], calls[1] | {"state": "failed"}]
    assert shown(calls, failed) == [[DONE, OPEN], [DONE, "failed"]]


def test_a_host_that_runs_ahead_of_its_device_has_finished_nothing_by_it():
    calls = reductions(1, 2, 3, 4, backend="nccl")
    assert shown(calls, calls, blocked=(1,))[0] == [DONE, OPEN, OPEN, OPEN]


def test_a_message_without_a_wait_is_unfinished_only_if_it_lacks_its_other_end():
    sends = [{"kind": "send", "peer": 1, "seq": seq} for seq in (1, 2)]
    receives = [{"kind": "recv", "peer": 0, "seq": 1}]
    assert shown(sends, receives) == [[UNSEEN, OPEN], [UNSEEN]]
