"""The model's connections, counters and timeouts, on a clock that the test moves."""

import itertools
import math

import pytest

from commsan.simulation.nccl.model.cluster import Cluster
from commsan.simulation.nccl.model.flight_recorder import Call, Group
from commsan.simulation.nccl.model.operations import Launch, Membership, Primitive
from commsan.simulation.nccl.model.settings import NCCL, NCCL2, Settings


class Job:
    """Two ranks in one group, whose calls carry no data."""

    def __init__(self, generation, **settings):
        self.cluster = Cluster()
        self.ranks = [self.cluster.join(Settings(generation, **settings)) for _ in range(2)]
        for number, rank in enumerate(self.ranks):
            rank.open_group(Group(0, "0", "default_pg", (0, 1), number))
        self._numbers = itertools.count()

    def call(self, rank, *kinds, on="world"):
        """Make one call, or a batch of several."""
        calls = [Call(kind, kind.upper(), timeout_ms=5000) for kind in kinds]
        if len(calls) == 1:
            ticket = self.ranks[rank].record(0, calls[0], "alone", False)
        else:
            for call in calls:
                self.ranks[rank].record(0, call, "batched", False)
            closing = Call("coalesced", "COALESCED", timeout_ms=5000)
            ticket = self.ranks[rank].record(0, closing, "closing", False)
        primitives = [Primitive(k, peer=None if k == "all_gather" else 1 - rank) for k in kinds]
        launch = Launch(next(self._numbers), Membership(on, rank, 2), primitives)
        self.ranks[rank].launch(launch, 0, ticket)
        return launch.number

    def wait(self, seconds):
        return self.cluster.advance(self.cluster.now + seconds)

    def dump(self, only_active=False):
        return self.ranks[0].dump(False, True, False, only_active)

    @property
    def counters(self):
        status = self.dump()["pg_status"]["0"]
        return status["last_enqueued_collective"], status["last_completed_collective"]

    def entries(self, *fields, only_active=False):
        return [tuple(e[name] for name in fields) for e in self.dump(only_active)["entries"]]


def test_a_dump_sees_completion_before_the_watchdog_does():
    job = Job(NCCL)
    for rank in range(2):
        job.call(rank, "all_gather")
    assert (job.counters, job.entries("state", "retired")) == ((1, -1), [("completed", False)])

    job.wait(0.1)
    assert (job.counters, job.entries("state", "retired")) == ((1, 1), [("completed", True)])


@pytest.mark.parametrize("noticed_by", ["watchdog", "handle", "next call"])
def test_the_hook_counts_from_zero_and_knows_only_what_the_backend_has_noticed(noticed_by):
    job = Job(NCCL2)
    launch = job.call(0, "all_gather")
    job.call(1, "all_gather")
    job.wait(0.5)
    assert (job.counters, job.entries("state")) == ((0, -1), [("scheduled",)])

    if noticed_by == "watchdog":
        job.wait(0.5)
    elif noticed_by == "handle":
        assert job.ranks[0].is_completed(0, launch)
    else:
        job.call(0, "all_gather")
    assert (job.counters[1], job.entries("state")[0]) == (0, ("completed",))


def test_messages_that_end_out_of_order_leave_the_counters_apart_at_rest():
    job = Job(NCCL)
    job.call(0, "recv", on="one peer")
    job.call(0, "send", on="another")
    job.wait(0.1)
    job.call(1, "send", on="one peer")
    job.wait(0.1)

    assert (job.counters, job.entries("op_id", only_active=True)) == ((2, 1), [])


def test_messages_and_collectives_share_the_counters_so_a_hang_can_look_idle():
    job = Job(NCCL)
    for rank in range(2):
        job.call(rank, "all_gather")
    job.call(0, "recv")
    job.wait(0.1)

    assert job.counters == (1, 1)
    assert job.entries("profiling_name", only_active=True) == [("recv",)]


def test_a_finished_batchs_messages_stay_scheduled():
    job = Job(NCCL)
    for rank in range(2):
        job.call(rank, "recv", "send")
    job.wait(0.1)

    assert job.entries("profiling_name", "op_id", "p2p_seq_id", "state") == [
        ("recv", 1, 1, "scheduled"),
        ("send", 2, 1, "scheduled"),
        ("coalesced", 2, 1, "completed"),
    ]


def test_under_the_hook_a_hung_batch_reads_completed_and_still_times_out():
    job = Job(NCCL2)
    job.call(0, "recv", "send")

    assert job.entries("p2p_seq_id", "state") == [(1, "completed"), (2, "completed")]
    assert job.counters == (1, 1)
    assert "Operation timed out after 5000 ms" in job.wait(5)[0].log[0][1]


def test_split_group_takes_an_op_id_but_no_entry():
    job = Job(NCCL2)
    job.ranks[0].note_split(0)
    job.call(0, "all_gather")

    assert job.entries("op_id", "collective_seq_id") == [(1, 1)]


@pytest.mark.parametrize("generation", [NCCL, NCCL2], ids=["nccl", "nccl2"])
class TestBoth:
    def test_without_a_buffer_there_are_no_counters(self, generation):
        job = Job(generation, buffer_size=0)
        job.call(0, "all_gather")

        assert [job.dump()[key] for key in ("pg_status", "pg_config", "entries")] == [{}, {}, []]

    def test_the_buffer_keeps_the_newest_entries(self, generation):
        job = Job(generation, buffer_size=2)
        for _ in range(3):
            job.call(0, "all_gather")

        assert job.entries("record_id") == [(1,), (2,)]

    def test_the_watchdog_times_out_once_and_only_the_rank_that_waits(self, generation):
        job = Job(generation)
        job.call(0, "all_gather")

        assert job.wait(4) == []
        assert [timeout.rank for timeout in job.wait(1)] == job.ranks[:1]
        assert job.cluster.next_event() == math.inf

    def test_blocking_wait_has_no_watchdog(self, generation):
        job = Job(generation, blocking_wait=True)
        launch = job.call(0, "all_gather")

        assert job.wait(9) == []
        assert job.counters == ((0, -1) if generation.uses_hook else (-1, -1))
        assert "Watchdog caught collective operation timeout" in job.ranks[0].expire(0, launch)


def test_connecting_ends_a_set_time_after_the_last_member_comes():
    job = Job(NCCL, connect_s=4)
    first = job.ranks[0].connect(0, Membership("world", 0, 2))
    job.wait(100)
    assert not first.is_over()

    second = job.ranks[1].connect(0, Membership("world", 1, 2))
    job.wait(3.9)
    assert not first.is_over() and not second.is_over()

    job.wait(0.1)
    assert first.is_over() and second.is_over()


def test_a_lagging_device_catches_up_by_itself():
    job = Job(NCCL, lag_s=1)
    launch = job.call(0, "send")
    job.wait(0.5)
    assert not job.ranks[0].is_completed(0, launch)

    job.wait(0.5)
    assert job.ranks[0].is_completed(0, launch)


def test_settings_prefer_the_newer_name():
    environ = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "7"}

    assert Settings.read(NCCL, environ) == Settings(NCCL, buffer_size=0)
