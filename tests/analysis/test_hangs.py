import subprocess
import sys

import pytest
from logged import timeout, verdict
from simulated_jobs import Job, call, recv, send

from commsan.analysis.hangs.observed import ObservedWait, observed_roots
from commsan.analysis.hangs.search import find_hangs, hang_fallout
from commsan.model.frames import Frame
from commsan.model.ops import ANY_SOURCE

BARRIER, REDUCE = call("barrier", line=40), call("all_reduce")
TWO_GROUPS = {"dense": range(3), "expert": range(3)}
IN_ORDER = [call("all_reduce", "dense"), call("all_reduce", "expert")]


def verdicts(job, **options):
    return [(f.cause, f.ranks, f.certainty) for f in find_hangs(job.recording(**options))]


def test_a_finished_job_and_one_in_flight_have_no_hang():
    job = Job([[REDUCE]] * 2)
    assert verdicts(job) == []
    waiting = {
        rank: {"status": "running", "completed": {}, "blocked_in": tuple(job.ops[rank])}
        for rank in range(2)
    }
    assert verdicts(job, states=waiting) == []


def test_a_rank_that_is_elsewhere_is_never_proven_and_its_line_comes_first():
    world = Job([[REDUCE]] * 3, frozen={2: 0}).recording(
        states={2: {"stack": (Frame("loader.py", 7),)}}
    )
    (finding,) = find_hangs(world)
    assert (finding.cause, finding.ranks) == ("collective.missing-rank", (2,))
    assert finding.certainty == "likely"
    assert [site.file for site in finding.sites] == ["loader.py", "train.py"]
    assert [(each.ranks, each.summary) for each in finding.fallout] == [
        ((0, 1), "wait for rank 2 in all_reduce #1")
    ]


def test_a_rank_that_left_is_proven_once_the_waiters_are_settled():
    job = Job([[REDUCE] * 2, [REDUCE], [REDUCE] * 2])
    assert verdicts(job) == [("collective.missing-rank", (1,), "proven")]
    unsettled = {rank: {"settled": False} for rank in range(3)}
    assert verdicts(job, states=unsettled) == [("collective.missing-rank", (1,), "likely")]


def test_the_chain_leads_through_other_groups():
    groups = {"tp0": [0, 1], "tp1": [2, 3], "dp0": [0, 2], "dp1": [1, 3]}
    programs = [
        [call("all_reduce", f"tp{rank // 2}"), call("all_reduce", f"dp{rank % 2}")]
        for rank in range(4)
    ]
    (finding,) = find_hangs(Job(programs, groups, frozen={3: 0}).recording())
    assert finding.context[1] == "rank 0 waits for 1-2, which wait for 3"


def test_a_cycle_blames_the_rank_whose_order_differs():
    job = Job([IN_ORDER, IN_ORDER[::-1], IN_ORDER], TWO_GROUPS)
    assert verdicts(job) == [("deadlock.cycle", (1,), "proven")]
    assert verdicts(job, states={0: {"settled": False}}) == [("deadlock.cycle", (1,), "likely")]


def test_a_late_rank_could_change_the_blame_for_a_cycle():
    job = Job([IN_ORDER, IN_ORDER[::-1], IN_ORDER], TWO_GROUPS, frozen={2: 0})
    assert verdicts(job) == [("deadlock.cycle", (0, 1), "likely")]


def test_a_long_ring_of_sends_is_one_cycle():
    size = 3000
    job = Job([[send((rank + 1) % size), recv((rank - 1) % size)] for rank in range(size)])
    assert verdicts(job) == [("deadlock.cycle", tuple(range(size)), "proven")]


def test_a_skipped_send_blames_the_rank_that_went_on():
    job = Job([[recv(1), recv(2), BARRIER], [BARRIER], [send(0), BARRIER]])
    # With no history, rank 0 may as well have posted one receive too many.
    assert verdicts(job) == [("p2p.unmatched", (1,), "likely")]


def test_any_rank_that_can_move_releases_a_receive_from_any():
    programs = [[recv(ANY_SOURCE), recv(ANY_SOURCE), BARRIER], [BARRIER], [send(0), BARRIER]]
    assert verdicts(Job(programs, frozen={2: 0})) == [("collective.missing-rank", (2,), "likely")]
    assert verdicts(Job(programs)) == [("p2p.unmatched", (1,), "likely")]


def test_a_broadcast_that_may_finish_without_a_member_is_no_proven_cycle():
    groups = {"pair": [1, 2]}
    cast, pair = call("broadcast", peer=0), call("all_reduce", "pair")
    assert verdicts(Job([[cast], [cast, pair], [pair, cast]], groups))[0][2] == "likely"
    cast = call("broadcast", peer=2)
    assert verdicts(Job([[cast], [cast, pair], [pair, cast]], groups))[0][2] == "proven"


def test_a_new_group_waits_only_for_its_members():
    create = call("new_group", "@", members=(0, 1))
    assert verdicts(Job([[create]] * 3, frozen={2: 0})) == []
    job = Job([[create := create | {"members": (0, 1, 2)}, BARRIER], [create, BARRIER], [BARRIER]])
    assert verdicts(job) == [("group.creation-mismatch", (2,), "proven")]


def test_fallout_reaches_those_who_wait_with_a_culprit_and_behind_them():
    programs = [[call("barrier", "pair"), BARRIER], [call("reduce", "pair"), BARRIER], [BARRIER]]
    world = Job(programs, {"pair": [0, 1]}, clashes_hang=True).recording()
    assert {rank for each in hang_fallout(world, [1]) for rank in each.ranks} == {0, 2}


@pytest.mark.parametrize(("culprit", "waiting_in"), [(0, "broadcast"), (1, "all_reduce")])
def test_fallout_names_the_call_that_the_waiter_itself_made(culprit, waiting_in):
    world = Job([[call("all_reduce")], [call("broadcast", peer=0)]], clashes_hang=True).recording()
    (row,) = hang_fallout(world, [culprit])
    assert row.summary == f"waits for rank {culprit} in {waiting_in} #1"


def test_ranks_that_wait_for_a_skipped_collective_have_not_skipped_their_send():
    layer = call("all_reduce", "tp")
    programs = [[recv(1), BARRIER], [layer, send(0), BARRIER], [BARRIER], [layer, BARRIER]]
    assert verdicts(Job(programs, {"tp": [1, 2, 3]})) == [("deadlock.cycle", (2,), "likely")]


def test_history_tells_a_skipped_collective_from_a_skipped_send():
    sender, receiver = [send(1), REDUCE] * 4, [recv(0), REDUCE] * 4
    skipped_send = Job([sender[:4] + sender[5:], receiver])
    assert verdicts(skipped_send) == [("p2p.unmatched", (0,), "proven")]
    skipped_collective = Job([sender, receiver[:5] + receiver[6:]])
    assert verdicts(skipped_collective) == [("deadlock.cycle", (1,), "proven")]


def test_a_cycle_that_waits_for_another_cycle_is_not_a_root():
    groups = {"a": [0, 1], "b": [0, 1], "c": [2, 3], "d": [1, 2, 3]}
    a, b, c, d = (call("all_reduce", name) for name in groups)
    job = Job([[a, b], [b, a, d], [c, d], [d, c]], groups)
    assert verdicts(job) == [("deadlock.cycle", (0, 1), "proven")]


def test_observed_waits_lead_through_other_groups_to_one_process():
    waits = [ObservedWait("ab", 7, {"c": 6, "e": 7}), ObservedWait("c", 3, {"d": 2})]
    assert observed_roots("RAS report", waits) == {"absent": ["d"]}


@pytest.mark.parametrize(("source", "silent"), [("log", [2]), ("stack", None)])
def test_silence_counts_only_where_a_rank_that_waits_would_have_left_a_record(source, silent):
    assert observed_roots(source, [ObservedWait([0, 1], unseen=[2])]).get("silent") == silent


def idle_at(rank, group, count):
    return (
        f"[rank{rank}]: [PG ID 0 PG GUID {group} Rank {rank}] Got a dump signal. "
        f"Last enqueued NCCL work: {count}, last completed NCCL work: {count}.\n"
    )


def test_watchdogs_counters_show_the_absent_rank_of_every_group():
    log = timeout(0, group="1") + idle_at(1, "1", 89) + timeout(2, group="2") + idle_at(3, "2", 89)
    assert verdict(log) == ("collective.missing-rank", (1, 3))


def test_watchdogs_counters_show_a_cycle():
    log = timeout(2, group="2") + idle_at(2, "1", 89)
    log += "".join(timeout(rank, group="1") + idle_at(rank, "2", 89) for rank in (0, 1))
    assert verdict(log) == ("deadlock.cycle", (2,))


def test_a_hang_without_a_cycle_does_not_load_networkx():
    program = (
        "import sys\n"
        "import commsan.analysis.recordings.analyzer\n"
        "from commsan.analysis.hangs.observed import ObservedWait, observed_roots\n"
        "print(observed_roots('log', [ObservedWait([0], 1, {1: 0})]), 'networkx' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "{'absent': [1]} False\n"
