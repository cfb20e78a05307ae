"""Written states of jobs on NCCL whose hosts have run past the fault, as they do on a GPU."""

import pytest
from msgspec.structs import replace
from written_runs import rank

from commsan.analysis.hangs.search import find_hangs
from commsan.analysis.recordings.failures import own_failures
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.worlds import recorded_worlds
from commsan.model.frames import Frame
from commsan.model.ops import Op
from commsan.model.recording import Ending, Lane, NodeState, RecordedException, lane_of

EXITED = Ending(how="exited", time_ns=0)


def issued(number, groups, code="dist.all_reduce(x)", state="completed", **fields):
    """One of three ranks, with an all_reduce in the group that each letter names."""
    ops = [
        Op(
            rank=number,
            index=index,
            group=group,
            kind="all_reduce",
            seq=groups[: index + 1].count(group),
            backend="nccl",
            state=state,
            frames=(Frame("/job/train.py", 20, "main", code),),
        )
        for index, group in enumerate(groups)
    ]
    lanes = [
        Lane(key=lane_of(op), count=op.seq, finished=op.seq, backend="nccl", last=op)
        for op in {op.group: op for op in ops}.values()
    ]
    summary = rank(number, 3, lanes=tuple(lanes), recent=tuple(ops), **fields)
    (group,) = summary.groups
    groups = [replace(group, key=name, name=name, backends={"cuda": "nccl"}) for name in "ab"]
    return replace(summary, groups=tuple(groups))


def recorded(ranks):
    return recorded_worlds([NodeState(node="n", run="r", started_ns=1, ranks=tuple(ranks))])[0]


def hangs(ranks):
    return [(f.cause, f.ranks, f.certainty) for f in find_hangs(world_of(recorded(ranks)))]


def queued(orders, busy=("a", "b"), **fields):
    at_rest = {"device_busy": busy, "quiet_s": 9.0, "is_sampled": True}
    return [issued(n, order, **at_rest, **fields) for n, order in enumerate(orders)]


def test_queues_in_different_orders_are_a_cycle_but_no_proof():
    assert hangs(queued(["ababab", "abbaab", "ababab"])) == [("deadlock.cycle", (1,), "likely")]


@pytest.mark.parametrize(
    "ranks",
    [
        queued(["ababab"] * 3),
        queued(["ababab", "abbaab", "ababab"], code="dist.all_reduce(x, async_op=True)"),
        queued(["ababab", "abbaab", "ababab"], busy=("b",)),
    ],
    ids=["one order", "asynchronous", "one group has finished"],
)
def test_other_queues_are_no_cycle(ranks):
    assert hangs(ranks) == []


def failed(number, calls, message="Connection closed by remote peer", from_peers=True):
    failure = RecordedException(
        type="DistBackendError", message=message, frames=(), from_peers=from_peers
    )
    return issued(number, "a" * calls, state="issued", failure=failure, ending=EXITED)


def test_a_rank_that_left_early_is_named_although_the_others_failed_at_once():
    left = issued(1, "aaa", ending=EXITED, has_left=True)

    assert hangs([failed(0, 4), left, failed(2, 4)]) == [
        ("collective.missing-rank", (1,), "proven")
    ]


def test_a_rank_that_is_only_behind_is_not_blamed_for_a_broken_connection():
    assert hangs([failed(0, 4), issued(1, "aaa"), failed(2, 4)]) == []
    assert hangs([failed(0, 4), failed(1, 3), failed(2, 4)]) == []


def test_two_first_sends_are_not_blamed_on_the_network():
    message = (
        "NCCL error in: ProcessGroupNCCL.cpp:4257, internal error\nLast error:\nncclSocketInit: "
        "connecting to address  with family 1 is neither AF_INET(2) nor AF_INET6(10)"
    )
    world = recorded([failed(n, 1, message, from_peers=False) for n in (0, 1)])

    (finding,) = own_failures(world, world_of(world), {})
    assert (finding.cause, finding.certainty) == ("p2p.unmatched", "likely")
    assert "let one receive first" in finding.fix[0]
