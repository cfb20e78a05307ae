"""NCCL's own ways to hang, and to look hung: the stand-in's programs, on real NCCL."""

from pathlib import Path

import pytest
from fault_suite import GPU_LIMIT, GPU_STALL_LIMIT_S, ON_GPU, launch
from jobs import assert_unharmed, marked_lines, only_error, sanitize

pytestmark = pytest.mark.gpu

PROGRAM = Path(__file__).parents[1] / "trust" / "on_nccl.py"
EAGER = {"EAGER": "1"}


@pytest.fixture
def run(tmp_path):
    def run(scenario, ranks, *flags, **variables):
        command, env = launch(ranks, PROGRAM, scenario), ON_GPU | variables
        job = sanitize(command, tmp_path, "--on-hang", "stop", *flags, env=env, timeout=80)
        assert not [gap for gap in job.report["gaps"] if "bug" in gap["remedy"]], job.stderr
        return job

    return run


def named(value):
    return ",".join(value) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("scenario", "ranks", "variables"),
    [
        ("late_to_connect", 2, {}),
        ("only_one_end_batches", 2, EAGER),
        ("replays_what_the_other_runs", 2, {}),
        ("host_goes_on_to_gloo", 2, {}),
        ("outsider_is_late_for_new_group", 3, EAGER),
        ("outsider_never_calls_new_group", 3, {}),
        ("splits", 3, EAGER),
        ("shrinks_a_group", 3, EAGER),
        ("shrinks_the_world", 3, EAGER),
    ],
    ids=named,
)
def test_a_job_that_only_looks_hung_is_left_alone(run, scenario, ranks, variables):
    assert_unharmed(run(scenario, ranks, "--halt", **variables))


@pytest.mark.parametrize(
    ("scenario", "variables", "advice"),
    [
        ("first_batch_lacks_a_member", {}, "first call needs every member"),
        ("outsider_skips_new_group", EAGER, "even one that is not in the group"),
        ("outsider_skips_split_group", EAGER, ""),
        ("absent_from_shrinking", EAGER, ""),
    ],
    ids=named,
)
def test_the_rank_that_a_communicator_lacks_is_named(run, scenario, variables, advice):
    job = run(scenario, 3, *GPU_LIMIT, **variables)

    assert advice in only_error(job, "collective.missing-rank", [2])["fix"][0]


@pytest.mark.parametrize(
    "variables", [{"TORCH_FR_BUFFER_SIZE": "0"}, {"TORCH_NCCL_BLOCKING_WAIT": "1"}], ids=named
)
def test_without_counters_a_hang_is_still_found_beside_a_gap(run, variables):
    job = run("absent_from_a_collective", 2, *GPU_LIMIT, **variables)

    only_error(job, "collective.missing-rank", [1])
    assert any("cannot read nccl's counters" in gap["summary"] for gap in job.report["gaps"])


def test_counters_that_differ_at_rest_are_no_stall(run):
    rest = str(GPU_STALL_LIMIT_S + 2)

    assert_unharmed(run("messages_end_out_of_order", 3, *GPU_LIMIT, LONG_ENOUGH_S=rest))


def test_a_batch_waits_for_its_partner(run):
    only_error(run("absent_from_a_batch", 2, *GPU_LIMIT), "p2p.unmatched", [1])


def test_a_batched_send_is_followed_to_the_batchs_own_handle(run):
    root = only_error(run("writes_a_batched_send", 2), "async.buffer-modified", [0])

    assert {root["sites"][0]["line"]} == marked_lines(PROGRAM, "written")


def test_a_batched_message_cannot_meet_a_plain_one(run):
    root = only_error(run("only_one_end_batches", 2, *GPU_LIMIT), "p2p.unmatched", [0, 1])

    assert "Only one end uses batch_isend_irecv" in root["fix"][0]


def test_calls_before_the_first_capture_are_still_compared(run):
    job = run("differs_before_a_capture", 3, *GPU_LIMIT)

    assert only_error(job, "collective.dtype-mismatch", [1])["certainty"] == "proven"


def test_a_shrunk_group_keeps_the_global_ranks(run):
    job = run("differs_after_shrinking", 3, *GPU_LIMIT, **EAGER)

    only_error(job, "collective.dtype-mismatch", [0, 2])


def test_an_extra_call_that_holds_up_the_teardown_is_named(run):
    only_error(run("extra_call_at_the_end", 3, *GPU_LIMIT), "collective.missing-rank", [2])


@pytest.mark.parametrize("flags", [(), ("--strict",)], ids=["default", "strict"])
def test_work_whose_handle_was_dropped_is_still_done(run, flags):
    job = run("drops_its_handles", 2, *flags)

    assert_unharmed(job)
    assert {finding["severity"] for finding in job.having("async.unwaited")} == {"note"}


def test_a_small_send_that_nobody_receives_is_a_warning(run):
    assert_unharmed(run("small_send_is_never_received", 2), "p2p.unmatched")


def test_a_wait_to_connect_is_over_once_the_job_trains(run):
    rest = str(GPU_STALL_LIMIT_S + 2)

    assert_unharmed(run("trains_without_a_pause", 2, *GPU_LIMIT, LONG_ENOUGH_S=rest))
