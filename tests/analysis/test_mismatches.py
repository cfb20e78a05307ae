import pytest
from simulated_jobs import Job, call, recv, send, tensors

from commsan.analysis.matching.faults import find_mismatches
from commsan.analysis.overview import overview
from commsan.model.frames import Frame


def findings(*programs, groups=None, without=()):
    return find_mismatches(Job(programs, groups or {}).recording(without=without))


def verdicts(*programs, **options):
    return [(f.cause, f.ranks, f.certainty) for f in findings(*programs, **options)]


@pytest.mark.parametrize(
    ("usual", "odd", "cause", "summary"),
    [
        (
            call("barrier"),
            call("all_reduce"),
            "op",
            "rank 1 calls all_reduce, ranks 0, 2 call barrier",
        ),
        (call("all_reduce"), call("all_reduce", dtype="int32"), "dtype", "rank 1 passes int32"),
        (call("all_gather"), call("all_gather", shape=[5]), "shape", "float32[5] (20 bytes)"),
        (call("reduce", shape=[2, 3]), call("reduce", shape=[3, 2]), "shape", "float32[3, 2]"),
        (call("broadcast", peer=0), call("broadcast", peer=1), "arg", "rank 1 passes root 1"),
        (call("all_reduce", reduce_op="sum"), call("all_reduce", reduce_op="max"), "arg", "max"),
    ],
)
def test_the_minority_is_blamed(usual, odd, cause, summary):
    (finding,) = findings([usual], [odd], [usual])
    assert (finding.cause, finding.ranks) == (f"collective.{cause}-mismatch", (1,))
    assert (finding.severity, finding.certainty, finding.hosts) == ("error", "proven", ("node0",))
    assert summary in finding.summary
    assert [side.ranks for side in finding.sides] == [(1,), (0, 2)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (call("gather", outputs=tensors([4], [4])), call("gather", outputs=())),
        (call("scatter", inputs=tensors([4], [4])), call("scatter", inputs=())),
        (call("all_gather", outputs=tensors([4], [4])), call("all_gather", outputs=tensors([8]))),
        (
            call("all_gather", shape=[2], outputs=tensors([2], [3])),
            call("all_gather", shape=[3], outputs=tensors([2], [3])),
        ),
        (
            call("reduce_scatter", shape=[2], inputs=tensors([2], [3])),
            call("reduce_scatter", shape=[3], inputs=tensors([2], [3])),
        ),
        (
            call("all_to_all", shape=[3], sends=(1, 2), receives=(1, 5)),
            call("all_to_all", shape=[9], sends=(5, 4), receives=(2, 4)),
        ),
        (call("all_reduce", inputs=None, outputs=None), call("all_reduce", reduce_op="max")),
        (call("all_reduce", dtype=None), call("all_reduce")),
        (call("all_reduce", shape=[]), call("all_reduce", shape=[1])),
        (send(1, shape=[2, 3]), recv(0, shape=[6])),
    ],
)
def test_legal_differences_are_no_findings(one, other):
    assert findings([one], [other]) == []


def test_a_flat_view_is_a_warning():
    (finding,) = findings([call("all_reduce", shape=[2, 3])], [call("all_reduce", shape=[6])])
    assert finding.severity == "warning"


def test_uneven_lists_must_agree():
    good = call("all_gather", shape=[2], outputs=tensors([2], [3], [2]))
    odd = call("all_gather", shape=[4], outputs=tensors([2], [4], [2]))
    assert verdicts([good], [odd], [good]) == [("collective.shape-mismatch", (1,), "proven")]


def test_splits_are_compared_pairwise():
    even = call("all_to_all", sends=(2, 2, 2), receives=(2, 2, 2))
    odd = call("all_to_all", sends=(3, 2, 1), receives=(2, 2, 2))
    (finding,) = findings([even], [odd], [even])
    assert finding.ranks == (1,)
    assert "rank 1 sends 3 elements, rank 0 expects 2" in finding.summary


def test_a_message_names_both_ends_and_repeats_are_one_finding():
    sender = [send(1, shape=[10], dtype="int64")] * 3, [send(3, shape=[10], dtype="int64")]
    (finding,) = findings(sender[0], [recv(0, shape=[10])] * 3, sender[1], [recv(2, shape=[10])])
    assert finding.summary == "rank 0 sends int64, rank 1 receives float32"
    assert finding.context[0] == "group 0 (ranks 0-3, gloo), message 1 from rank 0 to rank 1"
    assert finding.ranks == (0, 1, 2, 3)
    assert [(side.size, side.site.line) for side in finding.sides] == [
        ("80 bytes", 20),
        ("40 bytes", 30),
    ]


def test_what_follows_from_a_skipped_call_is_no_finding():
    step = [call("all_reduce", line=1), call("all_reduce", shape=[9], line=2), call("barrier")]
    assert verdicts(step * 2, step[1:] + step, step * 2) == [
        ("collective.shape-mismatch", (1,), "proven")
    ]


def test_independent_faults_come_in_their_order():
    usual = [call("all_reduce", "b", reduce_op="sum", line=1), call("all_reduce", "a", line=2)]
    odd = [usual[0] | {"reduce_op": "max"}, call("all_reduce", "a", dtype="int32", line=2)]
    found = findings(usual, odd, usual, groups={"a": range(3), "b": range(3)})
    assert [f.cause for f in found] == ["collective.arg-mismatch", "collective.dtype-mismatch"]


def test_unseen_members_that_could_turn_the_vote_lower_the_certainty():
    usual, odd = [call("all_reduce")], [call("all_reduce", dtype="int32")]
    assert verdicts(odd, odd, usual, usual, usual, without=[3, 4])[0][1:] == ((2,), "likely")
    assert verdicts(odd, usual, usual, usual, usual, without=[4])[0][1:] == ((0,), "proven")


def test_a_tie_blames_both_unless_sibling_groups_tell_them_apart():
    odd, groups = [call("all_reduce", "tp0", dtype="int32")], {"tp0": [0, 1], "tp1": [2, 3]}
    programs = [call("all_reduce", "tp0")], odd, *[[call("all_reduce", "tp1")]] * 2
    assert verdicts(*programs[:2], groups={"tp0": [0, 1]})[0][1:] == ((0, 1), "proven")
    assert verdicts(*programs, groups=groups)[0][1:] == ((1,), "likely")


def test_groups_created_in_another_order():
    order = [call("new_group", "@", members=members) for members in [(0, 1), (0, 2)]]
    assert verdicts(order, order, order[::-1]) == [("group.creation-mismatch", (2,), "proven")]


def test_a_group_of_one_clashes_only_with_a_group_that_waits_for_its_maker():
    alone = [[call("new_group", "@", members=(rank,))] for rank in range(3)]
    pair, trio = ([call("new_group", "@", members=each)] for each in [(0, 1), (0, 1, 2)])
    assert verdicts(*alone) == verdicts(pair, pair, alone[2]) == []
    assert verdicts(trio, trio, alone[2]) == [("group.creation-mismatch", (2,), "proven")]


@pytest.mark.parametrize(("line", "is_advised"), [(10, False), (11, True)])
def test_calls_from_different_lines_may_not_be_meant_as_one(line, is_advised):
    usual = [call("broadcast", peer=0)]
    (finding,) = findings([call("broadcast", peer=0, dtype="int32", line=line)], usual, usual)
    assert any("different lines" in fix for fix in finding.fix) == is_advised


def test_the_first_place_where_paths_part_is_shown():
    def via(line):
        return call("all_reduce", frames=(Frame("lib.py", 5), Frame("train.py", line)))

    usual, odd = [via(1), via(2), call("barrier")], [via(1), via(7), via(2)]
    (finding,) = findings(usual, odd, usual)
    assert "first differ at collective 2: rank 1 at train.py:7" in finding.context[1]


def test_the_timeline_marks_the_first_mismatch():
    usual = [call("all_reduce")] * 30
    world = Job([usual, [*usual[:20], call("barrier"), *usual[21:]], usual]).recording()
    report = overview(world, find_mismatches(world))
    assert {(c.rank, c.seq) for c in report.timeline if c.mismatched} == {(0, 21), (1, 21), (2, 21)}
    assert [each.ranks for each in report.ranks if each.role == "culprit"] == [(1,)]
