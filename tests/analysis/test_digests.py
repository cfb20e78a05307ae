"""Journals written by the real recorder's writer, read back and compared by their digests."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.model.ranks import expand_runs, runs_of
from commsan.model.recording import NodeState
from commsan.readers.recording import stored
from commsan.readers.recording.history import History
from commsan.readers.recording.ring import RingReader
from commsan.recorder import format
from commsan.recorder.writer.journal import Journal
from commsan.recorder.writer.stacks import Line, Stack
from commsan.supervisor.final_report import analyzer_for

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=25)
SIZE = 3
STACK = Stack([Line("/job/train.py", 7, "main")])


def record(folder, rank, calls, events):
    """Return the summary and the one segment of a rank that made these calls."""
    journal = Journal(f"{folder}/{rank}.ring")
    journal.set_sticky("world", "world", rank=rank, size=SIZE, address=":1", nth=0)
    group = {"name": "0", "description": "", "backends": {}, "timeout_s": None}
    journal.set_sticky("group", "group", key="g", ranks=[[0, SIZE, 1]], **group)
    signatures = {}
    for fields in calls:
        if repr(fields) not in signatures:
            signatures[repr(fields)] = journal.signature(
                **{"group": "g", "backend": "gloo", **fields}
            )
        ref = journal.issue(signatures[repr(fields)], STACK)
        if fields.get("peer") != format.ANY_SOURCE:
            journal.finish(ref)
    for name, fields in events:
        journal.event(name, op=journal.encode_ref(ref), **fields)
    ring, history = RingReader(Path(f"{folder}/{rank}.ring")), History(str(rank))
    _, first, data = ring.read(is_over=True)
    history.feed(first, data)
    ring.close()
    journal.ring.close()
    return history.summary(0), stored.HEADER.pack(stored.SEGMENT_MAGIC, format.VERSION, 0) + data


def verdict(calls_by_rank, damage=lambda segment: segment, events=()):
    with tempfile.TemporaryDirectory() as folder:
        ranks = [record(folder, rank, calls, events) for rank, calls in enumerate(calls_by_rank)]
    files = {stored.segment_name(s.recording, 0): damage(segment) for s, segment in ranks}
    summaries = tuple(summary for summary, _ in ranks)
    node = NodeState(node="n", run="r", started_ns=0, ranks=summaries, is_finished=True, status=0)
    node = stored.decode(stored.encode(node), NodeState)
    return analyzer_for(lambda _: files).examine([node], 0, final=True).report


def reduction(count):
    tensors = [["float32", [count]]]
    return {"kind": "all_reduce", "inputs": tensors, "outputs": tensors, "reduce_op": "sum"}


@QUICK
@given(st.lists(st.integers(1, 4), min_size=1, max_size=300), st.data())
def test_ranks_that_agree_are_quiet_however_far_apart(sizes, data):
    lengths = [data.draw(st.integers(1, len(sizes))) for _ in range(SIZE)]

    report = verdict([list(map(reduction, sizes[:length])) for length in lengths])

    assert (report.findings, report.gaps) == ((), ())


@QUICK
@given(st.integers(1, 300), st.integers(0, SIZE - 1), st.data())
def test_one_odd_call_is_found_wherever_it_is(length, culprit, data):
    index = data.draw(st.integers(0, length - 1))
    calls = [[reduction(4)] * (length + data.draw(st.integers(0, 100))) for _ in range(SIZE)]
    calls[culprit][index] = reduction(5)

    root = verdict(calls).root_cause

    assert (root.cause, root.ranks) == ("collective.shape-mismatch", (culprit,))
    assert f"collective {index + 1}" in root.context[0]


@QUICK
@given(st.lists(st.integers(1, 9), min_size=SIZE**2, max_size=SIZE**2), st.booleans())
def test_all_to_all_splits_may_differ_but_must_fit(counts, is_broken):
    sends = [counts[rank * SIZE : rank * SIZE + SIZE] for rank in range(SIZE)]
    receives = [[row[rank] for row in sends] for rank in range(SIZE)]
    receives[1][2] += is_broken
    calls = [
        [{"kind": "all_to_all", "inputs": [["int8", [sum(s)]]], "sends": s, "receives": r}]
        for s, r in zip(sends, receives, strict=True)
    ]

    assert bool(verdict(calls).root_cause) == is_broken


@QUICK
@given(st.integers(0, 2000), st.binary(max_size=40))
def test_a_damaged_segment_never_blames_an_innocent_rank(index, junk):
    calls = [[reduction(4)] * 20 for _ in range(SIZE)]
    calls[2][10] = reduction(5)

    report = verdict(calls, lambda segment: segment[:index] + junk + segment[index + 40 :])

    assert report.root_cause.ranks == (2,) if report.root_cause else report.gaps


@QUICK
@given(st.lists(st.integers(0, 50), unique=True))
def test_members_survive_being_written_as_runs(ranks):
    assert expand_runs(runs_of(ranks)) == tuple(ranks)


def message(kind, peer, dtype="float32"):
    return {"kind": kind, "peer": peer, "inputs": [[dtype, [4]]], "outputs": [[dtype, [4]]]}


def on_fake(*calls):
    return [{**call, "backend": "fake"} for call in calls]


@pytest.mark.parametrize(
    ("calls", "ranks", "reason"),
    [
        ([on_fake(reduction(size)) for size in (4, 4, 5)], (0, 1, 2), "fake, a backend"),
        ([on_fake(message("send", 1)), on_fake(message("recv", 0, "int32")), []], (0, 1), "fake"),
        ([[message("send", 0), message("recv", 0, "int32")], [], []], (0,), "to itself"),
        (
            [[message("send", 1)], [message("recv", -1), message("recv", 0, "int32")], []],
            (1,),
            "any source",
        ),
    ],
)
def test_traffic_that_is_not_compared_is_a_gap(calls, ranks, reason):
    (gap,) = verdict(calls).gaps

    assert gap.ranks == ranks
    assert reason in gap.summary and "not compared" in gap.summary


def test_a_fake_group_of_one_rank_has_nothing_to_compare():
    group = {"key": "one", "name": "1", "description": "", "backends": {}, "timeout_s": None}
    calls = [on_fake({**reduction(4), "group": "one"}), [reduction(4)], [reduction(4)]]

    assert verdict(calls, events=[("group", {**group, "ranks": [[0, 1, 1]]})]).gaps == ()


def test_values_that_racing_threads_keep_from_being_compared_are_a_gap():
    event = "fingerprint", {"out": ["ab", 1.0, 0], "marks": format.UNORDERED}

    (gap,) = verdict([[reduction(4)]] * SIZE, events=[event]).gaps

    assert gap.ranks == (0, 1, 2) and "several threads" in gap.summary
