"""NCCL's rules, on journals that stand in for ranks whose hosts run ahead of their devices."""

import time

import pytest
from msgspec.structs import replace

from commsan.model.recording import Limits, NodeState
from commsan.readers.recording.history import History
from commsan.readers.recording.ring import RingReader
from commsan.recorder.writer.journal import Journal
from commsan.recorder.writer.stacks import Line, Stack
from commsan.supervisor.final_report import analyzer_for

TENSORS = [["float32", [4]]]


def line(number):
    return Stack([Line("/job/train.py", number, "main")])


class Rank:
    def __init__(self, folder, rank, size, variables=()):
        self.path = folder / f"{rank}.ring"
        self.journal = Journal(str(self.path))
        self.journal.set_sticky("world", "world", rank=rank, size=size, address=":1", nth=0)
        self.journal.set_sticky("settings", "settings", variables=dict(variables))
        group = {"name": "0", "description": "", "backends": {"cuda": "nccl"}, "timeout_s": 600}
        self.journal.set_sticky("group", "group", key="g", ranks=[[0, size, 1]], **group)

    def call(self, kind, at, **fields):
        """The wait returns at once, whatever the device has done."""
        signature = self.journal.signature(
            group="g", kind=kind, backend="nccl", inputs=TENSORS, outputs=TENSORS, **fields
        )
        ref = self.journal.issue(signature, line(at))
        self.journal.finish(ref)
        return ref

    def rest(self, at, device_is_busy, seconds=3, blocked_in=()):
        waiting = [self.journal.encode_ref(ref) for ref in blocked_in]
        thread = {"main": True, "waiting": waiting, "may_time_out": False}
        self.journal.event(
            "sample",
            after=self.journal.last_activity,
            idle=False,
            threads=[{**thread, "stack": self.journal.stack_id(line(at))}],
            device_busy=["g"] if device_is_busy else [],
        )
        history, ring = History(self.path.stem), RingReader(self.path)
        history.feed(*ring.read(is_over=True)[1:])
        ring.close()
        self.journal.ring.close()
        return replace(history.summary(time.monotonic_ns() + seconds * 10**9), is_fresh=True)


def ruling(summaries, **limits):
    judge = analyzer_for(lambda _: {})
    node = NodeState(node="n", run="r", started_ns=0, ranks=(*summaries,), limits=Limits(**limits))
    return [judge.examine([replace(node, beat=beat)], beat) for beat in range(4)][-1]


@pytest.mark.parametrize("device_confirms", [True, False])
def test_a_cycle_is_proven_only_where_the_device_confirms_it(device_confirms, tmp_path):
    ranks = [Rank(tmp_path, rank, 2) for rank in range(2)]
    for number, rank in enumerate(ranks):
        rank.call("recv", 10, peer=1 - number)

    result = ruling(rank.rest(20, device_confirms) for rank in ranks)

    found = [(finding.cause, finding.certainty) for finding in result.report.findings]
    assert found == [("deadlock.cycle", "proven")] * device_confirms
    assert bool(result.stop) == device_confirms


def test_a_send_queued_behind_a_stuck_receive_releases_nobody(tmp_path):
    ranks = [Rank(tmp_path, rank, 2) for rank in range(2)]
    for number, rank in enumerate(ranks):
        rank.call("recv", 10, peer=1 - number)
        rank.call("send", 11, peer=1 - number)

    root = ruling((rank.rest(20, True) for rank in ranks), stall_limit_s=2).report.root_cause

    assert (root.cause, root.ranks) == ("deadlock.cycle", (0, 1))


def test_hosts_far_ahead_still_wait_for_the_absent_rank(tmp_path):
    ranks = [Rank(tmp_path, rank, 3) for rank in range(3)]
    for number, rank in enumerate(ranks):
        for _ in range(5 if number == 2 else 200):
            rank.call("all_reduce", 10)
    summaries = [rank.rest(30 + number, number != 2) for number, rank in enumerate(ranks)]

    assert ruling(summaries).report.findings == ()
    root = ruling(summaries, stall_limit_s=2).report.root_cause
    assert (root.cause, root.ranks, root.certainty) == ("collective.missing-rank", (2,), "likely")
    assert root.sites[0].line == 32


@pytest.mark.parametrize(("seconds", "is_proven"), [(0.5, False), (1.5, False), (3, True)])
def test_a_blocked_host_proves_nothing_until_its_device_is_asked(seconds, is_proven, tmp_path):
    """A proof from the barrier would name the wrong call, and be withdrawn a second later."""
    *stayers, leaver = ranks = [Rank(tmp_path, rank, 3) for rank in range(3)]
    for rank in ranks:
        rank.call("all_reduce", 10)
    summaries = []
    for rank in stayers:
        rank.call("all_reduce", 11)
        signature = rank.journal.signature(group="g", kind="barrier", backend="nccl")
        barrier = rank.journal.issue(signature, line(12))
        summaries.append(rank.rest(12, False, seconds, blocked_in=[barrier]))
    summaries.append(replace(leaver.rest(30, False), has_left=True))

    result = ruling(summaries)

    assert bool(result.stop) == is_proven
    assert ["all_reduce #2" in f.summary for f in result.report.findings] == [True] * is_proven


def test_devices_that_all_stay_busy_blame_no_rank(tmp_path):
    ranks = [Rank(tmp_path, rank, 2) for rank in range(2)]
    for rank in ranks:
        rank.call("all_reduce", 10)

    result = ruling((rank.rest(20, True) for rank in ranks), stall_after_s=2)

    (finding,) = result.report.findings
    assert (finding.cause, finding.severity, finding.ranks) == (
        "timeout.unexplained",
        "warning",
        (),
    )
    assert result.is_stalled  # which asks Flight Recorder what each device has finished


@pytest.mark.parametrize(
    ("variables", "severity"),
    [
        ({}, "warning"),
        ({"TORCH_NCCL_AVOID_RECORD_STREAMS": "1"}, "warning"),
        ({"TORCH_NCCL_AVOID_RECORD_STREAMS": "1", "NVIDIA_PYTORCH_VERSION": "25.04"}, "error"),
    ],
)
def test_an_early_free_is_as_bad_as_the_build_makes_it(variables, severity, tmp_path):
    sender = Rank(tmp_path, 0, 2, variables)
    journal, flags = (
        sender.journal,
        dict.fromkeys(("dropped", "covered", "others_completed"), False),
    )
    op, stack = journal.encode_ref(sender.call("send", 10, peer=1)), journal.stack_id(line(11))
    journal.event("hazard", kind="freed", op=op, stack=stack, answer=None, **flags)

    findings = ruling([sender.rest(12, False)]).report.findings

    assert [f.severity for f in findings if f.cause == "async.buffer-modified"] == [severity]
