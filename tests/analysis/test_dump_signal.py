"""A dump signal speaks of a timeout, although a rank that merely exits can send it too."""

import pytest
from logged import OOM, STEPS, agent_failure, report, table, timeout, traceback, verdict

SET = "TORCH_NCCL_EXTRA_DUMP_ON_EXEC=1\n"


def said(rank, text, level="E", clock="10:10:00"):
    head = f"[rank{rank}]:[{level}105 {clock}.000000000 ProcessGroupNCCL.cpp:1800]"
    return f"{head} [PG ID 0 PG GUID 0(default_pg) Rank {rank}] {text}\n"


def dumps(rank, stacks):
    text = f"Include stack trace: {stacks}, only active collectives: 0"
    return said(rank, f"ProcessGroupNCCL preparing to dump debug info. {text}")


def told(rank, sender, stacks=1):
    return (
        said(rank, "Observed flight recorder dump signal from another rank via TCPStore.")
        + said(
            rank,
            f"Received a dump signal due to a collective timeout from  rank {sender} and we will "
            "try our best to dump the debug info. Last enqueued NCCL work: 9, last completed NCCL "
            "work: 9.This is most likely caused by incorrect usages of collectives",
        )
        + dumps(rank, stacks)
    )


def ended(rank):
    text = "Terminating the process after attempting to dump debug info, due to collective "
    return said(rank, f"{text}timeout or exception.", "F", "10:18:00")


@pytest.mark.parametrize("ending", ["", agent_failure(0, -6) + table(0, 0, -6)])
@pytest.mark.parametrize(
    ("start", "certainty"),
    [
        (dumps(1, 0), "likely"),
        (SET + told(1, 1), "likely"),  # the signal of an earlier attempt is still in the store
        (told(1, 1), "possible"),
    ],
)
def test_an_abort_with_no_timeout_is_put_down_to_the_setting(start, certainty, ending):
    found = report(start + told(0, 1) + ended(0) + ending)
    (finding,) = found.findings
    assert (finding.cause, finding.severity) == ("config.known-bug", "error")
    assert (finding.certainty, finding.ranks) == (certainty, ())
    assert finding.summary.startswith("torch aborted rank 0 after a dump signal from rank 1")
    assert "TORCH_NCCL_EXTRA_DUMP_ON_EXEC=0" in finding.fix[0]


@pytest.mark.parametrize("text", [dumps(1, 0) + told(0, 1), told(0, 1) + STEPS])
def test_a_signal_that_ended_nothing_is_a_warning(text):
    assert [(f.cause, f.severity) for f in report(text).findings] == [
        ("config.known-bug", "warning")
    ]


def test_a_rank_that_sends_it_as_it_fails_has_timed_nobody_out():
    root = report(traceback(OOM, 1) + dumps(1, 0) + told(0, 1) + ended(0)).root_cause
    assert (root.cause, root.ranks, root.fallout) == ("process.device-oom", (1,), ())


@pytest.mark.parametrize("stacks", [0, 1])
def test_a_real_timeout_stays_one(stacks):
    heard = told(0, 1, stacks) + ended(0)
    assert verdict(SET + timeout(1, seq=10) + dumps(1, stacks) + heard) == (
        "collective.missing-rank",
        (0,),
    )
    # The log of the rank that timed out is missing.
    assert verdict(SET + heard) == ("timeout.unexplained", ())
