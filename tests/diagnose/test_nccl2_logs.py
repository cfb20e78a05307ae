"""Logs of nccl2, written after its source's format strings."""

import pytest
from logged import OOM, STEPS, agent_failure, report, table, traceback, verdict

TIMED_OUT = "timeout - timeout watchdog detected operation timeout"
REMOTE = "remote process exited or there was a network error"
SYSTEM = "unhandled system error (run with NCCL_DEBUG=INFO for details)"
TIMEOUT = ("timeout.unexplained", ())


def said(rank, text, group="0", place=None, level="E"):
    place = rank if place is None else place
    head = f"[rank{rank}]:[{level}105 10:10:00.000000000 ProcessGroupNCCL.cpp:400]"
    return f"{head} [TC][rank={place}][name={group}] {text}\n"


def aborts(rank, reason):
    return said(rank, f"Aborting process on rank {rank} due to {reason}")


def times_out(rank):
    waiting = "Waiting 15000ms for health check and flight recorder dump before aborting"
    lines = said(rank, "Operation timed out after 600010 ms"), said(rank, waiting)
    return "".join(lines) + aborts(rank, TIMED_OUT)


FAILURES = {
    "the watchdog's first line": (said(1, "Operation timed out after 600010 ms"), TIMEOUT),
    "the watchdog's abort": (aborts(1, TIMED_OUT), TIMEOUT),
    "the next call's abort": (aborts(1, "timeout - collective operation timed out"), TIMEOUT),
    "an early release's abort": (said(1, "Aborting process due to timeout"), TIMEOUT),
    "clean-up only": (said(1, f"{TIMED_OUT} on rank 1; aborting the NCCL communicator"), TIMEOUT),
    "a blocking wait": (
        traceback(
            "torch.distributed.DistBackendError: Watchdog caught collective operation timeout: "
            "NCCL operation timed out",
            1,
        ),
        TIMEOUT,
    ),
    "the next call": (traceback("RuntimeError: NCCL operation timed out", 1), TIMEOUT),
    "shutting down": (traceback("RuntimeError: Work timed out during finalize", 1), TIMEOUT),
    "the rank that another's error holds up": (
        traceback(OOM, 3) + times_out(0) + times_out(1),
        ("process.device-oom", (3,)),
    ),
    "a lost peer": (
        said(1, f"nccl hit async error on rank 1: {REMOTE}")
        + aborts(1, f"error - nccl hit async error: {REMOTE}"),
        ("peer.lost", ()),
    ),
    "an error with no reason": (
        said(1, f"nccl hit async error on rank 1: {SYSTEM}")
        + aborts(1, f"error - nccl hit async error: {SYSTEM}"),
        ("error.unexplained", ()),
    ),
    "a fault that the watchdog meets": (
        said(1, "CUDA error during end event query: CUDA error: an illegal memory access was "
             "encountered")
        + aborts(1, "error - timeout watchdog detected operation error"),
        ("device.kernel-fault", (1,)),
    ),
    "NCCL's last warning": (
        traceback(
            "RuntimeError: Failed to initialize NCCL communicator: invalid usage (run with "
            "NCCL_DEBUG=WARN for details) \nNCCL Last Error: Duplicate GPU detected : rank 1 and "
            "rank 0 both on CUDA device 1b000",
            1,
        ),
        ("device.duplicate", ()),
    ),
    "a dtype": (
        traceback("RuntimeError: Unsupported tensor data type for NCCL", 1),
        ("backend.unsupported", (1,)),
    ),
}  # fmt: skip


@pytest.mark.parametrize("ending", ["", agent_failure(1, -6), "WORLD_SIZE=8\n" + table(1, 1, -6)])
@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_named_and_the_abort_that_follows_is_not(name, ending):
    text, expected = FAILURES[name]
    assert verdict(text + ending) == expected


def test_the_rank_that_is_silent_while_the_rest_time_out_is_named():
    text = "WORLD_SIZE=4\n" + "".join(map(times_out, (0, 1, 3))) + table(0, 0, -6)
    assert verdict(text) == ("collective.missing-rank", (2,))


@pytest.mark.parametrize(("group", "who"), [("0", "rank 2 "), ("5", "a process ")])
def test_only_the_default_groups_numbers_are_global(group, who):
    line = f"[TC][rank=2][name={group}] Operation timed out after 600010 ms\n"
    assert report(line).root_cause.summary.startswith(who)


@pytest.mark.parametrize(
    "text",
    [
        said(0, "Timeout thread starting for rank: 0", level="I"),
        said(0, "abort() requested on rank 0", level="I"),
        said(0, "ProcessGroupNCCL 0 was not finalized before destruction.", level="W"),
        said(0, "Operation timed out after 50 ms") + STEPS,
        "curl: (28) [upload] Operation timed out after 30001 milliseconds with 0 bytes received\n",
    ],
)
def test_look_alikes_are_quiet(text):
    assert report(text).findings == ()
