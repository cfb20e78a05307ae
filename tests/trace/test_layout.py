"""How calls are drawn, from written tracks and states."""

from itertools import zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from traces import Opened, names

from commsan.analysis.trace.drawing import draw_trace
from commsan.analysis.trace.rows import MOST_ROWS
from commsan.model.frames import Frame
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op
from commsan.model.pace import Pace
from commsan.model.recording import Ending, Lane, NodeState, RankSummary, RecordedGroup
from commsan.model.tracks import Sample, TimedCall, Track
from commsan.render.chrome_trace import render_trace

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
BEGAN = 1_700_000_000 * 10**9


def drawn(tracks, *changes):
    """`changes` are to the summary of each track's rank."""
    plain = RankSummary(recording="", rank=0, size=2, address="a:1", pace=Pace())
    ranks = tuple(
        replace(plain, recording=str(at), rank=track.rank, **fields)
        for at, (track, fields) in enumerate(zip_longest(tracks, changes, fillvalue={}))
    )
    node = NodeState(node="node", run="run", started_ns=BEGAN, ranks=ranks, is_finished=True)

    def read(node, recording, steps, calls):
        return [tracks[int(recording)]], True

    trace = draw_trace([node], (), read, lambda *_: ([], {}), None, None)
    return Opened(b"".join(render_trace(trace, str)))


def message(rank, seq, issued, ended=0, began=0, **fields):
    kind = "recv" if rank else "send"
    op = Op(rank=-1, index=0, group="0", kind=kind, seq=None, peer=1 - rank, backend="gloo")
    return TimedCall(op, seq, (), issued, began, ended, **fields)


@st.composite
def tracks_of(draw, rank):
    """Times fall within a few microseconds, so that many are equal once they are rounded."""
    times = st.integers(BEGAN, BEGAN + 20_000)
    calls = []
    for seq, issued in enumerate(sorted(draw(st.lists(times, min_size=1, max_size=8))), 1):
        ended = issued + draw(st.integers(0, 9000))
        began = draw(st.integers(issued, ended))
        waited = draw(st.sampled_from([(ended, began), (0, 0)]))
        calls.append(message(rank, seq, issued, *waited, is_background=draw(st.booleans())))
    step_ends = dict(enumerate(sorted(draw(st.lists(times, max_size=4))), 1))
    samples = [
        Sample(time, (Frame("train.py", time % 2, "main"),))
        for time in sorted(draw(st.lists(times, max_size=3)))
    ]
    return Track(rank=rank, calls=calls, step_ends=step_ends, samples=samples)


@seeded
@given(tracks_of(0), tracks_of(1))
def test_every_call_is_drawn_and_nests_and_every_arrow_binds(sender, receiver):
    trace = drawn([sender, receiver])

    for track in (sender, receiver):
        calls = {each["args"]["seq"]: each for each in trace.of("call", track.rank)}
        assert len(calls) == len(track.calls)
        for call in track.calls:
            assert abs(calls[call.seq]["dur"] - max(call.ended - call.issued, 0) / 1000) <= 1
    numbers = range(1, min(len(sender.calls), len(receiver.calls)) + 1)
    ends = [(a["pid"], a["args"]["seq"], b["pid"], b["args"]["seq"]) for a, b in trace.arrows]
    assert sorted(ends) == [(0, seq, 1, seq) for seq in numbers]


def test_a_thousand_open_calls_fit_a_few_rows():
    calls = [message(0, n, BEGAN + n * 5000, BEGAN + 10**9 + n) for n in range(1, 1001)]

    slices = drawn([Track(rank=0, calls=calls)]).of("call")

    assert len(slices) == 1000
    assert len({each["row"] for each in slices}) == MOST_ROWS + 1
    assert slices[-1]["args"]["lasted_us"] == 995_001


def test_samples_of_one_line_are_joined_but_never_across_a_wait():
    def seconds(value):
        return BEGAN + int(value * 1e9)

    loading = (Frame("/job/data.py", 14, "load_batch"), Frame("/job/train.py", 9, "main"))
    calls = [message(0, 1, BEGAN, seconds(0.1)), message(0, 2, seconds(1.1), seconds(1.2))]
    samples = [Sample(seconds(each / 4), loading) for each in range(1, 7)]

    slices = drawn([Track(rank=0, calls=calls, samples=samples)]).of("stack")

    assert [(e["ts"], e["end"], e["args"]["samples"]) for e in slices] == [
        (125_000, 1_100_000, 4),
        (1_200_000, 1_500_000, 2),
    ]
    assert slices[0]["name"] == "load_batch (data.py:14)"
    assert slices[0]["args"]["stack"] == "main:9 > load_batch:14"


@pytest.mark.parametrize(
    ("is_ddps", "peers_count", "name"),
    [
        (True, 1, "all_reduce"),
        (True, 0, "all_reduce (unfinished)"),
        (False, 1, "all_reduce (unfinished)"),
    ],
)
def test_a_killed_ranks_last_call_is_unfinished_unless_ddp_may_have_waited(
    is_ddps, peers_count, name
):
    op = Op(rank=0, index=7, group="0", kind="all_reduce", seq=1, backend="gloo", state="issued")
    killed = {
        "recent": (op,),
        "position": op.index,
        "lanes": (Lane(key=LaneKey("0"), count=1, last=op, last_is_unwatched=is_ddps),),
        "ending": Ending(how="vanished", time_ns=BEGAN + 10**9),
    }
    peer = {"lanes": (Lane(key=LaneKey("0"), count=peers_count),)}

    trace = drawn([Track(rank=0, calls=[TimedCall(op, 1, (), BEGAN)]), Track(rank=1)], killed, peer)

    assert names(trace.of("call")) == [name]


def test_a_message_between_two_worlds_has_its_arrow():
    group = RecordedGroup(
        key="0", name="weights", description="", ranks=((0, 2, 1),), backends={}, timeout_s=None
    )
    tracks = [Track(rank=0, calls=[message(n, 1, BEGAN + n * 5000, BEGAN + 9000)]) for n in (0, 1)]
    sides = [
        {"size": 1, "address": f"a:{n}", "groups": (replace(group, member=n),)} for n in (0, 1)
    ]

    trace = drawn(tracks, *sides)

    assert trace.names == {0: "rank 0 (world 1)", 1: "rank 0 (world 2)"}
    assert [names(ends) for ends in trace.arrows] == [["send to member 1", "recv from member 0"]]
    assert len(trace.of("call", group="weights")) == 2


def test_one_host_that_nothing_ties_leaves_the_others_aligned():
    barrier = Op(rank=-1, index=0, group="pair", kind="barrier", seq=None, backend="gloo")
    calls = [message(0, 1, BEGAN)]
    calls += [TimedCall(barrier, 1, (), at, at, at + 5000) for at in (BEGAN, BEGAN + 10**12)]
    tracks = [Track(rank=rank, calls=[call]) for rank, call in enumerate(calls)]

    trace = drawn(tracks, *({"host": host, "size": 3} for host in "abc"))

    assert [*trace.names.values()] == [
        "rank 0 on a (clock not aligned)",
        "rank 1 on b",
        "rank 2 on c",
    ]
    assert [each["end"] for each in trace.of("call", kind="barrier")] == [5, 5]
