"""Logs that resemble those of tests/diagnose/nccl, where one machine cannot make them."""

import pytest
from logged import call, init, nccl, report, verdict

REFUSED = "socketPollConnect: connect to 10.0.0.2<40001> returned Connection refused, exceeded"
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 7 ON gpu0 CANCELLED AT 2026-01-05T10:10:00 DUE TO TIME LIMIT ***\n"
)
FAILED = "[rank1]: RuntimeError: NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)\n"


def warn(rank, text):
    return nccl(rank, text).replace("NCCL INFO", "misc/socket.cc:1 NCCL WARN")


def joined(size, ranks=None):
    return "".join(init(rank, size) for rank in ranks or range(size))


def test_a_refusal_within_the_only_host_is_a_lost_rank():
    assert verdict(joined(2) + warn(0, REFUSED)) == ("peer.lost", (1,))


@pytest.mark.parametrize(
    "log",
    [
        joined(4) + warn(0, REFUSED),
        joined(4, ranks=[0, 1]) + warn(0, REFUSED),
        joined(2) + warn(0, REFUSED.replace("refused", "timed out")),
    ],
    ids=["two hosts", "one host's log", "no answer"],
)
def test_other_failures_to_connect_may_be_the_networks(log):
    assert verdict(log) == ("network.unreachable", ())


def test_hosts_whose_gpus_have_the_same_address_do_not_share_them():
    log = "".join(init(rank, 4).replace("1b000", f"1b00{min(rank, 2) % 2}") for rank in range(4))

    assert verdict(log + warn(2, "Duplicate GPU detected")) == ("device.duplicate", (2, 3))
    assert verdict(log) is None


def test_a_tie_on_the_world_size_blames_nobody():
    log = init(0, 2) + init(1, 3) + warn(0, "Bootstrap Root : mismatch in rank count from procs")

    assert verdict(log) == ("rendezvous.environment", ())


def test_a_warning_that_nccl_started_after_does_not_explain_a_later_failure():
    early, late = warn(1, "Could not probe the new transport"), warn(1, "AllReduce : invalid type")

    assert "invalid type" in report(early + joined(2) + late + FAILED).root_cause.summary
    assert "does not give its reason" in report(early + joined(2) + FAILED).root_cause.summary
    assert "Could not probe" in report(early + init(0, 2) + FAILED).root_cause.summary


@pytest.mark.parametrize(
    ("counts", "notes"),
    [
        ((3, 3, 3, 3), ()),
        ((2, 3, 2, 2), ()),
        ((3, 3, 2, 3), ("rank 2 had called fewer collectives than the others",)),
    ],
)
def test_only_a_minority_that_is_behind_is_pointed_out(counts, notes):
    calls = "".join(call(rank, "AllReduce", 4) * count for rank, count in enumerate(counts))
    root = report(joined(4) + calls + call(0, "Send", 4, root=1) + TIME_LIMIT).root_cause

    assert (root.cause, root.ranks, root.context) == ("process.terminated", (), notes)


def test_uneven_all_to_alls_are_not_compared_by_their_counts():
    calls = "".join(call(rank, "AllToAllv", 2, count=8 + rank) for rank in range(2))

    assert verdict(joined(2) + calls) is None
