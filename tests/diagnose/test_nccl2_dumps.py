"""Simulated dumps of nccl2, whose entries come from torch's generic hook."""

import pytest
from simulated_dumps import Hook, Recorder, pipeline
from simulated_jobs import Job, call, recv, send

from commsan import diagnose

STEPS = 8
LAYOUTS = [
    {},
    {"batched": True},
    {"batched": True, "lookahead": 6},
    {"batched": True, "lookahead": 2, "ring": 20},
    {"batched": True, "backend": "nccl-lazy"},
]


def errors(recorder, folder):
    report = diagnose(recorder.write(folder, "comm_lib_trace_rank_"))
    return [(f.cause, f.ranks) for f in report.findings if f.severity == "error"]


def without_last(program, kind):
    index = max(at for at, each in enumerate(program) if each["kind"] == kind)
    return program[:index] + program[index + 1 :]


@pytest.mark.parametrize("layout", [*LAYOUTS, {"can_tell": False}, {"active_only": True}])
def test_a_healthy_pipeline_is_quiet(tmp_path, layout):
    assert errors(Hook(Job(*pipeline(3, 2, STEPS)), **layout), tmp_path) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_skipped_send_is_found_although_its_receive_reads_completed(tmp_path, layout):
    programs, groups = pipeline(5, 1, STEPS)
    programs[1] = without_last(programs[1], "send")
    assert errors(Hook(Job(programs, groups), **layout), tmp_path) == [("p2p.unmatched", (1,))]


@pytest.mark.parametrize("stop", range(1, 8))
def test_a_stopped_rank_gets_the_verdict_that_the_older_backend_gives(tmp_path, stop):
    programs, groups = pipeline(4, 2, STEPS)
    job = Job(programs, groups, frozen={4: len(programs[4]) - 7 - stop})
    found = errors(Hook(job, lookahead=6, batched=True), tmp_path / "new")
    assert found == errors(Recorder(job, lookahead=6, batched=True), tmp_path / "old")
    assert [ranks for _, ranks in found] == [(4,)]


def test_a_wait_passes_down_a_chain_of_batches(tmp_path):
    job = Job([[send(1)] * 3, [recv(0), send(2)] * 3, [recv(1)] * 3], frozen={0: 2})
    report = diagnose(Hook(job, lookahead=2, batched=True).write(tmp_path))
    assert (report.root_cause.cause, report.root_cause.ranks) == ("p2p.unmatched", (0,))
    assert {rank for each in report.root_cause.fallout for rank in each.ranks} == {1, 2}


def test_a_hang_that_wrapped_rings_hide_is_a_gap(tmp_path):
    job = Job([[send(1)] * 30, [recv(0)] * 30], frozen={0: 25})
    report = diagnose(Hook(job, ring=10, batched=True).write(tmp_path))
    assert report.findings == ()
    assert any("nccl2 records a batch's messages" in gap.summary for gap in report.gaps)


@pytest.mark.parametrize("uncounted", [0, 1, 5, 200])
@pytest.mark.parametrize("layout", [{}, {"active_only": True}, {"can_tell": False}])
def test_counters_of_op_ids_hide_no_absent_rank(tmp_path, layout, uncounted):
    job = Job([[call("all_reduce")] * 9] * 4, frozen={2: 8})
    report = diagnose(Hook(job, uncounted=uncounted, **layout).write(tmp_path))
    (finding,) = report.findings
    assert finding.summary.startswith("rank 2 never called all_reduce #9")
    assert [(group.ops, group.backends) for group in report.groups] == [(9, {"cuda": "nccl2"})]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("allreduce_coalesced", "all_reduce"),
        ("_all_gather_base", "all_gather"),
        ("all_gather_into_tensor_coalesced", "all_gather"),
        ("reduce_scatter_tensor_coalesced", "reduce_scatter"),
        ("all_to_all_single", "all_to_all"),
    ],
)
def test_the_hooks_names_are_variants_of_one_kind(tmp_path, name, kind):
    job = Job([[call(name)], [call(kind)], [call(kind)]])
    assert errors(Hook(job), tmp_path) == []
