"""NCCL's own ways to hang, and to look hung, on the stand-in."""

from pathlib import Path

import pytest
from fault_suite import launch
from jobs import assert_unharmed, marked_lines, only_error

PROGRAM = Path(__file__).with_name("on_nccl.py")
LIMIT = ("--stall-limit", "4")


def runs(scenario, ranks=2, *flags, on="nccl", **variables):
    env = {"NCCL_STAND_IN": on, **variables}
    return pytest.mark.job(
        lambda: launch(ranks, PROGRAM, scenario), "--on-hang", "stop", *flags, env=env
    )


def each(**marks):
    return pytest.mark.parametrize("_", [pytest.param(n, marks=mark) for n, mark in marks.items()])


@runs("absent_and_slow_to_dump", 2, *LIMIT, on="nccl2")
def test_nccl2_names_an_absent_rank_and_dumps_its_own_recorder(job):
    only_error(job, "collective.missing-rank", [1])

    assert job.report["gaps"] == []
    assert b"nccl2:all_reduce" in next(job.out.glob("flight/*/rank_0")).read_bytes()


@each(
    no_buffer=runs("absent_from_a_collective", 2, *LIMIT, TORCH_FR_BUFFER_SIZE="0"),
    blocking_wait=runs("absent_from_a_collective", 2, *LIMIT, TORCH_NCCL_BLOCKING_WAIT="1"),
)
def test_without_counters_a_hang_is_still_found_beside_a_gap(job, _):
    only_error(job, "collective.missing-rank", [1])

    assert any("cannot read nccl's counters" in gap["summary"] for gap in job.report["gaps"])


@runs("absent_from_a_batch", 2, *LIMIT, on="nccl2")
def test_a_batch_that_nccl2_calls_complete_still_waits(job):
    only_error(job, "p2p.unmatched", [1])


@runs("writes_a_batched_send", on="nccl2")
def test_a_batched_send_is_followed_to_the_batchs_own_handle(job):
    root = only_error(job, "async.buffer-modified", [0])

    assert {root["sites"][0]["line"]} == marked_lines(PROGRAM, "written")


@runs("first_call_is_a_batch", 2, "--halt", NCCL_STAND_IN_CONNECT_S="6")
def test_a_batch_that_blocks_to_connect_is_no_cycle(job):
    assert_unharmed(job)


@runs("first_batch_lacks_a_member", 3, *LIMIT)
def test_a_first_batch_needs_every_member(job):
    assert (
        "first call needs every member" in only_error(job, "collective.missing-rank", [2])["fix"][0]
    )


@runs("only_one_end_batches", 2, *LIMIT)
def test_a_batched_message_cannot_meet_a_plain_one(job):
    assert (
        "Only one end uses batch_isend_irecv" in only_error(job, "p2p.unmatched", [0, 1])["fix"][0]
    )


@runs("only_one_end_batches", EAGER="1")
def test_with_a_device_id_it_can(job):
    assert_unharmed(job)


@runs("replays_what_the_other_runs")
def test_graph_replays_prove_no_mismatch(job):
    assert_unharmed(job)
    assert "CUDA graph replays" in job.report["gaps"][0]["summary"]


@runs("differs_before_a_capture", 3, *LIMIT)
def test_calls_before_the_first_capture_are_still_compared(job):
    assert only_error(job, "collective.dtype-mismatch", [1])["certainty"] == "proven"


@runs("messages_end_out_of_order", 3, "--stall-limit", "5")
def test_counters_that_differ_at_rest_are_no_stall(job):
    assert_unharmed(job)


@runs("host_goes_on_to_gloo")
def test_a_host_whose_device_waits_may_still_release_its_peer(job):
    assert_unharmed(job)


@runs("outsider_skips_new_group", 3, *LIMIT, EAGER="1")
def test_with_a_device_id_new_group_needs_the_outsiders(job):
    assert (
        "even one that is not in the group"
        in only_error(job, "collective.missing-rank", [2])["fix"][0]
    )


@each(
    connecting=runs("late_to_connect", 2, "--halt"),
    new_group=runs("outsider_is_late_for_new_group", 3, "--halt", EAGER="1"),
    split_group=runs("splits", 3, "--halt", EAGER="1"),
)
def test_a_rank_that_is_late_for_a_communicator_is_no_hang(job, _):
    assert_unharmed(job)


@runs("outsider_skips_split_group", 3, *LIMIT, EAGER="1")
def test_split_group_needs_the_outsiders(job):
    only_error(job, "collective.missing-rank", [2])


@each(**{name: runs("extra_call_at_the_end", 3, on=name) for name in ("nccl", "nccl2")})
def test_an_extra_call_that_holds_up_the_teardown_is_proven(job, _):
    assert only_error(job, "collective.missing-rank", [2])["certainty"] == "proven"


@runs("trains_without_a_pause", 2, "--stall-limit", "8", LONG_ENOUGH_S="9")
def test_a_wait_to_connect_is_over_once_the_job_trains(job):
    assert_unharmed(job)


@runs("drops_its_handles_as_on_cuda", 2, "--strict")
def test_strict_lets_a_job_synchronise_the_device_instead_of_waiting(job):
    assert_unharmed(job)
