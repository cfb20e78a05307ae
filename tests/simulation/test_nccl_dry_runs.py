"""What the model adds for dry runs: large and made-up values, shared GPUs and its own time."""

import itertools
import math
import random
import struct

import pytest

from commsan.simulation.nccl.model import arithmetic
from commsan.simulation.nccl.model.cluster import Cluster
from commsan.simulation.nccl.model.flight_recorder import Call, Group
from commsan.simulation.nccl.model.operations import (
    Contents,
    Launch,
    Membership,
    Primitive,
    Reduction,
    Span,
)
from commsan.simulation.nccl.model.patience import PERIOD_S, Patience
from commsan.simulation.nccl.model.settings import NCCL, Settings

SUM = Reduction("sum", "int32")
WORD, LARGE = Span(0, 0, 4), Span(1, 0, 1 << 40, is_large=True)


def holding(value, is_made_up=False, span=WORD):
    return Contents(span, bytearray(struct.pack("i", value)), is_made_up)


def all_reduce(value, is_made_up=False, how=SUM):
    return Primitive("all_reduce", [holding(value, is_made_up)], [WORD], None, how)


class Job:
    def __init__(self, size=2):
        self.cluster, self._numbers = Cluster(), itertools.count()
        self.ranks = [self.cluster.join(Settings(NCCL)) for _ in range(size)]
        for number, rank in enumerate(self.ranks):
            rank.open_group(Group(0, "0", "default_pg", tuple(range(size)), number))

    def launch(self, rank, *primitives, on="world", **options):
        member = Membership(on, rank, len(self.ranks))
        launch = Launch(next(self._numbers), member, list(primitives), **options)
        ticket = self.ranks[rank].record(0, Call("", "", timeout_ms=5000), "alone", False)
        self.ranks[rank].launch(launch, 0, ticket)
        return launch.number

    def collect(self, rank):
        results = self.ranks[rank].device.results
        writes = [item for item in results.items if isinstance(item, Contents)]
        self.ranks[rank].acknowledge(results.acknowledged + len(results.items))
        return [(struct.unpack("i", write.data)[0], write.is_made_up) for write in writes]


def test_large_calls_match_by_size_and_write_nothing():
    job = Job()
    for rank, more in ((0, 0), (1, 0), (0, 0), (1, 4)):
        span = LARGE._replace(size=LARGE.size + more)
        job.launch(rank, Primitive("all_reduce", [Contents(span, bytearray())], [span], None, SUM))

    assert [len(rank.device.unfinished) for rank in job.ranks] == [1, 1]
    assert job.collect(0) == []


def test_a_small_target_of_a_large_source_gets_made_up_zeros():
    job = Job()
    job.launch(0, Primitive("send", [Contents(LARGE._replace(size=4), bytearray())], [], 1))
    job.launch(1, Primitive("recv", [], [WORD], 0))

    assert job.collect(1) == [(0, True)]


def test_members_may_differ_on_whether_their_targets_are_large():
    job = Job()
    job.launch(0, Primitive("all_gather", [holding(1)], [LARGE._replace(size=8)]))
    job.launch(1, Primitive("all_gather", [holding(2)], [Span(2, 0, 4), Span(3, 0, 4)]))

    assert (job.collect(0), job.collect(1)) == ([], [(1, False), (2, False)])


def test_one_made_up_input_marks_every_result_and_those_queued_behind_it():
    job = Job()
    for rank in range(2):
        job.launch(rank, all_reduce(1, is_made_up=rank == 1))
        job.launch(rank, all_reduce(1))

    assert job.collect(0) == [(2, True), (4, True)]


def test_a_real_result_replaces_a_made_up_input_that_is_queued_behind_it():
    job = Job()
    job.launch(0, Primitive("recv", [], [WORD], 1))
    job.launch(0, all_reduce(0, is_made_up=True))
    job.launch(1, Primitive("send", [holding(7)], [], 0))
    job.launch(1, all_reduce(1))

    assert job.collect(1) == [(8, False)]


def test_a_factor_that_cannot_be_read_makes_up_the_result():
    job = Job(1)
    job.launch(0, all_reduce(3, how=Reduction("premul_sum", "int32", None)))

    assert job.collect(0) == [(0, True)]


@pytest.mark.parametrize("seed", range(20))
def test_results_are_the_same_whenever_hosts_collect_them(seed):
    job, chance = Job(), random.Random(seed)
    memory, turns = [1, 2], [0, 1] * 12
    chance.shuffle(turns)
    for rank in turns:
        job.launch(rank, all_reduce(memory[rank]))
        if chance.random() < 0.4 and (writes := job.collect(rank)):
            memory[rank] = writes[-1][0]

    final = [job.collect(rank) or [(memory[rank], False)] for rank in range(2)]
    assert [writes[-1][0] for writes in final] == [3 << 11] * 2


@pytest.mark.parametrize(("ends_launches", "results"), [(True, []), (False, [(3, False)])])
def test_a_rank_may_leave_its_last_call_behind_and_never_times_out(ends_launches, results):
    job = Job()
    job.launch(0, all_reduce(1))
    job.cluster.leave(job.ranks[0], ends_launches)
    assert job.cluster.advance(9999) == []

    job.launch(1, all_reduce(2))
    assert job.collect(1) == results


def test_an_event_holds_only_what_its_stream_had_been_given():
    job = Job()
    rank = job.ranks[0]
    job.launch(0, all_reduce(1), stream="side", is_async=False)
    rank.follow("event", "side")
    job.launch(0, all_reduce(1), stream="side", is_async=False)
    rank.follow("default", "event")
    assert not rank.is_idle("default")

    job.launch(1, all_reduce(1))
    assert [rank.is_idle(name) for name in ("event", "default", "side")] == [True, True, False]


def test_a_call_stirs_only_the_ranks_that_it_releases():
    job = Job(64)
    job.launch(5, Primitive("recv", [], [WORD], 9))
    assert job.cluster.stirred == set()

    job.launch(9, Primitive("send", [holding(1)], [], 5))
    assert job.cluster.stirred == {job.ranks[5], job.ranks[9]}


@pytest.mark.parametrize(
    ("gpus", "others"),
    [
        ([(0, "0"), (0, "1"), (0, "0")], [2, None, 0]),
        ([(0, "0"), (1, "0"), (0, "1")], [None] * 3),
        ([None, None, (0, "0")], [None] * 3),
    ],
)
def test_connecting_names_another_member_on_the_same_gpu(gpus, others):
    job = Job(3)
    waits = [job.ranks[n].connect(0, Membership("world", n, 3), gpus[n]) for n in range(3)]

    assert [wait.answer() for wait in waits] == others


def test_timeouts_run_on_their_own_clock_while_counters_move_in_real_time():
    job = Job()
    for rank in (0, 1, 0):
        launch = job.launch(rank, all_reduce(1))
    wait = job.ranks[0].wait(0, launch, 1000)

    assert (job.cluster.advance(9999, waited=0.5), wait.is_over()) == ([], False)
    assert job.ranks[0].watchdogs[0].status.last_completed_collective == 1
    (timeout,) = job.cluster.advance(9999, waited=5)
    assert wait.is_over()
    assert "ran for 5000 milliseconds" in timeout.log[0][1]


@pytest.mark.parametrize(
    ("activities", "deadline", "waited"),
    [
        (["computing"] * 200, 600, 0),
        (["computing", "idle"] * 100, 600, 0),
        (["idle"] * 201, 600, 50),
        (["stuck"] * 41, 600, 10),
        (["stuck"] * 40 + ["idle"] + ["stuck"] * 60, 600, 25),
        (["stuck"] * 83, 600, 600),
        (["stuck"] * 201, math.inf, 50),
    ],
)
def test_only_time_without_computing_counts_and_a_stuck_job_skips_it(activities, deadline, waited):
    patience = Patience()
    for turn, activity in enumerate(activities):
        patience.look(turn * PERIOD_S, activity, 2, deadline)

    assert patience.waited == pytest.approx(waited, abs=PERIOD_S)


def test_a_look_that_comes_late_counts_for_little():
    patience = Patience()
    for now in (0, 1000):
        patience.look(now, "stuck", 2, 600)

    assert patience.waited == 2 * PERIOD_S


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_sums_are_torchs(dtype):
    torch = pytest.importorskip("torch")
    codes = torch.cartesian_prod(*[torch.arange(256, dtype=torch.uint8)] * 2).T.contiguous()
    exact = codes.view(getattr(torch, dtype)).float().sum(0)
    fits = exact.abs() <= torch.finfo(getattr(torch, dtype)).max

    ours = arithmetic.reduce([bytes(row.tolist()) for row in codes], Reduction("sum", dtype))

    sums = torch.frombuffer(bytearray(ours), dtype=getattr(torch, dtype)).float()
    assert torch.equal(sums[fits], exact.to(getattr(torch, dtype)).float()[fits])
