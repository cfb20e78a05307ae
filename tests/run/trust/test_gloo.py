"""No healthy job is stopped or can tell, and the blame goes to the right party."""

import sys
from pathlib import Path

import pytest
from fault_suite import launch
from jobs import assert_unharmed, marked_lines, only_error

from commsan.model.recording import NodeState
from commsan.readers.recording import stored

PROGRAM = Path(__file__).with_name("on_gloo.py")
OWN_WORLDS = Path(__file__).with_name("own_worlds.py")


def runs(scenario, ranks=2, *flags, **options):
    return pytest.mark.job(lambda: launch(ranks, PROGRAM, scenario), *flags, **options)


def runs_processes(scenario, processes, *flags):
    return pytest.mark.job(lambda: [sys.executable, OWN_WORLDS, scenario, str(processes)], *flags)


def gaps(job):
    return " | ".join(gap["summary"] for gap in job.report["gaps"])


@runs("pool_busy_in_c")
def test_a_pool_thread_that_is_busy_in_c_may_release_a_wait(job):
    assert_unharmed(job)


@runs("thread_has_no_frame")
def test_so_may_a_thread_that_has_run_no_python_yet(job):
    assert_unharmed(job)


@runs("pool_is_idle")
def test_an_idle_pool_releases_nothing(job):
    assert only_error(job, "deadlock.cycle", [0, 1])["certainty"] == "proven"


@runs("timeout_is_caught")
def test_a_timeout_that_the_job_catches_ends_the_wait(job):
    assert_unharmed(job)


@runs("last_call_fails_and_is_caught")
def test_a_failure_that_the_job_gets_over_is_a_warning(job):
    assert_unharmed(job, "p2p.unmatched")
    assert "rank 0 caught the error" in job.having("p2p.unmatched")[0]["summary"]


@runs("timeout_is_raised_again")
def test_a_handler_that_raises_again_is_no_way_out(job):
    assert only_error(job, "deadlock.cycle", [0, 1])["certainty"] == "proven"


@runs("direct_call_shifts_the_count")
def test_a_call_that_is_not_counted_is_a_gap_and_no_mismatch(job):
    assert_unharmed(job)
    assert "calls straight to a backend object" in gaps(job)


@runs("quiet_patterns")
def test_join_and_many_tags_are_no_fault(job):
    assert_unharmed(job, "backend.unsupported")
    assert "too many tags out of order" in gaps(job)


@runs("cannot_tell")
def test_compile_faulthandler_and_pickle_work_as_without_us(job):
    assert_unharmed(job)
    seen = {"faulthandler is on": False, "the child left a stack": True}
    assert job.stdout == f"{seen} tensor([2., 2.])\n"
    # From Python 3.12, Gloo's own threads make any fork warn.
    assert "Warning" not in job.stderr.replace("DeprecationWarning: This process", "")


@runs("surprises_then_a_mismatch", 3)
def test_each_surprise_costs_one_gap(job):
    assert only_error(job, "collective.dtype-mismatch", [1])["certainty"] == "proven"
    assert len(job.report["gaps"]) == 3
    assert all(part in gaps(job) for part in ("written in Python", "threads", "PluggableAllocator"))


@runs("extra_call_at_the_end", 4)
def test_the_minority_that_makes_an_extra_call_is_at_fault(job):
    root = only_error(job, "collective.missing-rank", [3])

    assert root["summary"].startswith("only rank 3 calls dist.all_reduce()")
    assert {root["sites"][0]["line"]} == marked_lines(PROGRAM, "extra")


@runs("stopped_in_a_collective", 3, "--stall-limit", "7")
def test_a_stopped_rank_is_named_instead_of_the_network(job):
    assert "is stopped" in " ".join(only_error(job, "process.frozen", [1])["context"])
    assert "network" not in job.stderr


@pytest.mark.parametrize(
    "how",
    [
        pytest.param(how, marks=runs(f"exception_is_{how}"))
        for how in ("logged", "swallowed", "not_caught")
    ],
)
def test_an_exception_comes_before_the_handle_that_it_drops(job, how):
    root = only_error(job, "process.exception", [1])

    if how != "swallowed" or sys.version_info >= (3, 11):
        assert "KeyError: 'scale'" in root["summary"]
    assert {root["sites"][0]["line"]} == marked_lines(PROGRAM, "raises")
    assert not job.having("async.unwaited")


@runs("handle_is_dropped_after_a_harmless_exception")
def test_an_exception_that_skipped_no_wait_takes_no_blame(job):
    only_error(job, "async.unwaited", [1])


@runs("step_as_tag")
def test_the_step_as_tag_is_checked_in_bounded_space(job):
    root = only_error(job, "p2p.dtype-mismatch", [0, 1])

    assert "tag 2900" in root["context"][0]
    state = stored.decode(next(job.out.glob("*/*/state")).read_bytes(), NodeState)
    assert all(len(summary.lanes) < 70 for summary in state.ranks)


@runs("group_for_each_step")
def test_destroyed_groups_are_forgotten(job):
    assert_unharmed(job)
    assert len(job.report["groups"]) == 1 + 128


@runs("step_as_tag_skips_a_send")
def test_a_late_tag_that_is_skipped_is_still_a_proven_hang(job):
    root = only_error(job, "p2p.unmatched", [0, 1])

    assert root["summary"] == "rank 0 sends with tag 151, rank 1 receives with tag 150"
    assert root["certainty"] == "proven"


@runs("split_lacks_a_rank", 2, "--stall-limit", "3")
def test_the_rank_that_is_absent_from_a_split_is_named(job):
    assert "split_group" in only_error(job, "collective.missing-rank", [1])["summary"]


@runs_processes("raises_in_a_process", 3)
def test_an_exception_in_a_multiprocessing_rank_is_the_cause(job):
    assert only_error(job, "process.exception", [2])["summary"] == "rank 2 raised KeyError: 2"


@runs_processes("raises_in_a_pool", 3, "--stall-limit", "3")
def test_so_is_one_that_a_pool_hands_to_its_parent(job):
    assert only_error(job, "process.exception", [2])["summary"] == "rank 2 raised KeyError: 2"


@runs_processes("engine_is_slow", 3)
def test_a_group_across_worlds_is_no_cycle(job):
    assert_unharmed(job)
    assert job.report["gaps"] == []
    assert [group["ranks"] for group in job.report["groups"] if group["name"] == "sync"] == [[1, 0]]


@runs_processes("engine_is_stuck", 3, "--stall-limit", "3")
def test_a_wait_across_worlds_names_the_absent_member_as_its_own_world_does(job):
    root = only_error(job, "collective.missing-rank", [0])

    assert root["context"][0].startswith("member 1 is rank 0 in a world of 1")
    assert "time.sleep(600)" in root["sites"][0]["code"]


@runs_processes("engine_has_another_dtype", 3)
def test_calls_across_worlds_are_compared(job):
    root = only_error(job, "collective.dtype-mismatch", [0, 1])

    assert "member 0 passes float32 to broadcast, member 1 passes int32" in root["summary"]
    assert root["context"][0].startswith("member 0 is rank 1 in a world of 2")


@runs_processes("group_is_made_again", 2)
def test_a_name_that_is_used_again_is_another_group(job):
    assert_unharmed(job)
    assert [group["ops"] for group in job.report["groups"] if group["name"] == "sync"] == [1, 1]


@runs_processes("two_worlds_at_one_store", 4)
def test_worlds_that_cannot_be_told_apart_are_a_gap(job):
    assert_unharmed(job)
    assert "two worlds meet at one address" in gaps(job)


@runs("shrinks_the_world", 3, "--halt")
def test_nobody_waits_for_a_rank_that_was_shrunk_away(job):
    assert_unharmed(job)


@runs("raises_in_a_shrunk_world", 3)
def test_a_rank_that_was_renumbered_is_blamed_once_and_under_both_numbers(job):
    root = only_error(job, "process.exception", [1])

    assert "rank 1 was rank 2 before the world shrank" in root["context"]


@runs("differs_in_a_shrunk_group", 3)
def test_a_shrunk_group_keeps_the_global_ranks(job):
    only_error(job, "collective.dtype-mismatch", [0, 2])


@runs("prints_a_caught_traceback")
def test_a_traceback_that_a_successful_job_printed_is_no_warning(job):
    assert "KeyError" in job.stderr
    assert_unharmed(job)
