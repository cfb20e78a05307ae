"""The plan and the verdict on simulated clusters, with hardware that the tests do not have."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from probe_jobs import statuses, verdicts

from commsan.analysis.probe.failures import cause_of, fix_for
from commsan.analysis.probe.plan import plan, round_robin
from commsan.analysis.probe.rendezvous import explain_rendezvous_error
from commsan.analysis.probe.report import explain_results, with_probe_action
from commsan.model.probe import (
    Check,
    Device,
    Launch,
    Listener,
    Member,
    Outcome,
    ProbeFailure,
    ProbeResults,
    RendezvousError,
    Sharing,
    StepResult,
    Timing,
    Transfer,
)

quick = settings(derandomize=True, deadline=None, database=None, max_examples=40)
SOUND = Transfer(20, 40)
HANG = ProbeFailure("timeout", "connecting")


def simulate(nodes, gpus, link=None, member=None, outcome=None, listens=None, rounds=15):
    """`link` gives a Transfer or a Failure for a sender and a receiver; None leaves it sound."""
    members = [
        Member(
            rank=rank,
            world_size=nodes * gpus,
            host=f"n{node}",
            local_rank=rank % gpus,
            gpus=gpus,
            versions={"torch": "2.8.0+cu128", "nccl": "2.27.3"},
            interfaces={
                f"10.0.{node}.1/16": "eth0",
                f"10.1.{node}.1/24": "ib0",
                "172.17.0.1/16": "docker0",
            },
            route=f"10.0.{node}.1",
        )
        for rank in range(nodes * gpus)
        for node in [rank // gpus]
    ]
    results = ProbeResults(
        launch=Launch(world_size=nodes * gpus),
        backend="nccl",
        timeout_s=60,
        members=tuple(member(each) or each if member else each for each in members),
    )

    def run(step, team, rank):
        if outcome and (special := outcome(step.test, rank)):
            return special
        if step.test == "pair":
            result = (link and link(rank, sum(team) - rank)) or SOUND
            return (
                Outcome(rank, (), result)
                if type(result) is ProbeFailure
                else Outcome(rank, (result,))
            )
        address = (listens and listens(rank)) or f"10.1.{rank // gpus}.1"
        readings = {
            "device": (Device(rank % gpus, "H100", f"uuid{rank}"), Listener(address)),
            "collectives": (Check("barrier"), Check("all_reduce")),
            "bandwidth": (
                Timing("all_reduce", 8, 1e-5),
                *(Timing(name, 10**9, 0.01) for name in ("all_reduce", "all_gather", "broadcast")),
            ),
            "ipc": tuple(Sharing(kind, "", True, 66) for kind in ("plain", "torch", "graph")),
        }
        return Outcome(rank, readings[step.test])

    for step in plan(results, rounds):
        busy = [rank for team in step.teams for rank in team]
        assert len(busy) == len(set(busy))
        results.trials += [
            StepResult(step.test, tuple(run(step, team, rank) for rank in team))
            for team in step.teams
        ]
    return with_probe_action(explain_results(results))


def across(gpus, ranks, result):
    return lambda a, b: result if a // gpus != b // gpus and {a, b} & {*ranks} else None


@pytest.mark.parametrize("size", range(10))
def test_everyone_meets_everyone_once_in_the_fewest_rounds(size):
    rounds = list(round_robin(range(size)))
    assert sorted(sum(rounds, [])) == list(itertools.combinations(range(size), 2))  # noqa: RUF017
    assert len(rounds) == (size - 1 + size % 2 if size > 1 else 0)


def test_bus_bandwidth_is_that_of_nccl_tests():
    report = simulate(2, 2)
    assert set(statuses(report).values()) == {"passed"}
    detail = next(stage.detail for stage in report.stages if stage.name == "bus bandwidth")
    assert detail.startswith("all_reduce 150 GB/s, all_gather 75 GB/s, broadcast 100 GB/s")


@quick
@given(st.integers(3, 9), st.integers(1, 4), st.data())
def test_a_bad_node_is_isolated(nodes, gpus, data):
    node = data.draw(st.integers(0, nodes - 1))
    fault, cause = data.draw(
        st.sampled_from([(HANG, "network.unreachable"), (Transfer(20, 1), "process.slow")])
    )
    ranks = tuple(range(node * gpus, (node + 1) * gpus))
    report = simulate(nodes, gpus, across(gpus, ranks, fault))
    assert verdicts(report) == [("error", cause, ranks)]
    assert (report.action, report.exclude) == ("exclude", (f"n{node}",))


@quick
@given(st.integers(1, 6), st.integers(1, 4), st.integers())
def test_passing_noise_is_not_a_slow_link(nodes, gpus, seed):
    chance, disturbed = random.Random(seed), set()

    def link(a, b):
        if (a, b) not in disturbed and chance.random() < 0.3:
            disturbed.add((a, b))
            return Transfer(9000, 0.01)
        return Transfer(chance.uniform(15, 40), chance.uniform(25, 45))

    assert simulate(nodes, gpus, link).findings == ()


def test_one_bad_adapter_is_laid_to_its_rank():
    error = ProbeFailure("error", "sending", "NET/IB: Got completion from peer with status=12")
    report = simulate(4, 8, across(8, [13], error))
    assert verdicts(report) == [("error", "network.rdma", (13,))]


def test_half_speed_and_high_latency_are_warnings():
    for fault in (Transfer(20, 15), Transfer(900, 40)):
        assert verdicts(simulate(4, 2, across(2, [3], fault))) == [
            ("warning", "process.slow", (3,))
        ]


def test_a_fabric_that_is_bad_everywhere_blames_nobody():
    everywhere = range(12)
    dead = simulate(6, 2, across(2, everywhere, HANG), listens=lambda rank: f"10.0.{rank // 2}.1")
    assert verdicts(dead) == [("error", "network.unreachable", ())]
    assert verdicts(simulate(6, 2, across(2, everywhere, Transfer(20, 0.03)))) == [
        ("warning", "process.slow", ())
    ]


def test_a_routed_fabric_that_is_down_may_or_may_not_be_the_wrong_one():
    found = simulate(3, 1, lambda a, b: HANG).root_cause
    assert (found.cause, found.certainty) == ("network.interface", "possible")


def test_a_link_that_drops_only_large_messages():
    found = simulate(
        3, 1, across(1, [2], ProbeFailure("timeout", "sending 65,536 bytes"))
    ).root_cause
    assert found.hosts == ("n2",)
    assert "MTU" in found.fix[0]


def test_the_only_link_is_held_against_gigabit_ethernet():
    assert statuses(simulate(2, 1))["link speed"] == "skipped"
    report = simulate(2, 1, lambda a, b: Transfer(20, 0.005))
    assert verdicts(report) == [("error", "process.slow", (0, 1))]


@pytest.mark.parametrize("nodes", [1, 2])
def test_gpus_bridged_in_twos_are_not_outliers(nodes):
    report = simulate(nodes, 8, lambda a, b: Transfer(10, 250) if a // 2 == b // 2 else None)
    assert report.findings == ()


def test_a_gpu_that_lost_nvlink():
    def link(a, b):
        return Transfer(10, 350) if a // 8 == b // 8 and 11 not in (a, b) else None

    assert verdicts(simulate(3, 8, link)) == [("warning", "process.slow", (11,))]


def test_docker0_everywhere_is_an_interface_fault():
    report = simulate(3, 1, lambda a, b: HANG, listens=lambda rank: "172.17.0.1")
    assert verdicts(report) == [("error", "network.interface", (0, 1, 2))]
    assert "NCCL_SOCKET_IFNAME=eth0" in report.root_cause.fix[0]


def test_untested_pairs_are_a_gap():
    report = simulate(8, 1, rounds=2)
    assert [gap.summary for gap in report.gaps] == ["8 of the 28 pairs of nodes were tested"]


def test_a_lost_rank_is_blamed_and_not_its_partner():
    def outcome(test, rank):
        return Outcome(rank, (), ProbeFailure("lost")) if (test, rank) == ("pair", 2) else None

    report = simulate(4, 1, across(1, [2], HANG), outcome=outcome)
    assert verdicts(report) == [("error", "peer.lost", (2,))]


def test_the_rank_that_got_least_far_is_the_suspect_of_a_hang():
    def outcome(test, rank):
        if (test, rank) == ("collectives", 1):
            return Outcome(rank, (), ProbeFailure("cancelled", "barrier"))
        if test == "collectives":
            return Outcome(rank, (Check("barrier"),), ProbeFailure("timeout", "all_reduce"))
        return None

    found = simulate(4, 1, outcome=outcome).root_cause
    assert (found.ranks, found.certainty) == ((1,), "possible")
    assert found.summary == "rank 1 on n1 hung for 60 s in barrier"


def differing(ranks, **fields):
    return lambda member: replace(member, **fields) if member.rank in ranks else None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"NCCL_PROTO": "LL"}, ["error"]),
        ({"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, ["error"]),
        ({"TORCH_DISTRIBUTED_DEBUG": "INFO"}, ["warning"]),
        ({"NCCL_CUMEM_ENABLE": "0"}, ["error"]),
        ({"NCCL_CROSS_NIC": "1"}, ["warning"]),
        ({"NCCL_IB_TIMEOUT": "22"}, ["warning"]),
        ({"NCCL_IB_HCA": "mlx5_1", "NCCL_DEBUG": "INFO", "CUDA_VISIBLE_DEVICES": "3"}, []),
    ],
)
def test_the_odd_setting_out(variables, expected):
    report = simulate(3, 1, member=differing([0], variables=variables))
    assert verdicts(report) == [(severity, "config.mismatch", (0,)) for severity in expected]


def test_another_image_is_one_finding_and_explains_a_hang():
    report = simulate(
        2,
        1,
        member=differing([1], versions={"torch": "2.7.0", "nccl": "2.26.2"}),
        outcome=lambda test, rank: Outcome(rank, (), HANG) if test == "collectives" else None,
    )
    assert verdicts(report) == [("error", "config.mismatch", (0, 1))]
    assert "hung" in report.root_cause.fallout[0].summary


@pytest.mark.parametrize(("fields", "ranks"), [({"rank": 1}, (1,)), ({"world_size": 8}, (2,))])
def test_misnumbered_ranks_stop_the_probe(fields, ranks):
    report = simulate(3, 1, member=differing([2], **fields))
    assert verdicts(report) == [("error", "rendezvous.environment", ranks)]
    assert statuses(report)["devices"] == "skipped"


@pytest.mark.parametrize(("versions", "severity"), [({"vllm": "0.11.0"}, "error"), ({}, "warning")])
def test_unshareable_memory_is_an_error_only_for_those_who_share_it(versions, severity):
    variables = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"}
    attempts = (Sharing("plain"), Sharing("torch", "cuIpcGetMemHandle: invalid argument"))
    report = simulate(
        1,
        1,
        member=differing([0], versions=versions, variables=variables),
        outcome=lambda test, rank: Outcome(rank, attempts) if test == "ipc" else None,
    )
    assert verdicts(report) == [(severity, "device.ipc", (0,))]
    assert report.findings[0].fix[0] == "Remove expandable_segments:True from PYTORCH_ALLOC_CONF."


def test_a_cpu_build_among_cuda_builds():
    broken = Outcome(1, (), ProbeFailure("error", "opening the device", "AttributeError"))
    report = simulate(
        3,
        1,
        member=differing([1], gpus=0, versions={"torch": "2.8.0+cpu"}),
        outcome=lambda test, rank: broken if rank == 1 else None,
    )
    assert ("error", "backend.unsupported", (1,)) in verdicts(report)


def test_working_ipc_with_a_handle_that_vllm_misreads():
    report = simulate(1, 2, member=differing([0, 1], vllm_handle_bytes=64))
    assert verdicts(report) == [("error", "device.ipc", (0, 1))]


@pytest.mark.parametrize(
    ("reason", "cause"),
    [("name", "network.interface"), ("leader", "rendezvous.incomplete"), ("lost", "peer.lost")],
)
def test_a_stranded_rank_reports_for_itself(reason, cause):
    launch = Launch(rank=3, world_size=4, master="head", port=29500)
    found = explain_rendezvous_error(RendezvousError(reason), launch, "n3", 60).root_cause
    assert found.cause == cause
    assert "rank 3" in found.summary


def failed_pair(kind, text):
    return StepResult("pair", (Outcome(0, (), ProbeFailure(kind, "sending", text)),))


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("crash", "Fatal Python error: Illegal instruction", "process.crash"),
        ("crash", "srun: error: gpu1: task 0: Out Of Memory", "process.host-oom"),
        ("error", "Cuda failure 2 'out of memory'", "process.device-oom"),
        ("error", "Call to ibv_reg_mr failed with error Cannot allocate memory", "host.limits"),
        ("error", "NET/IB : a warning that nobody has seen yet", "network.rdma"),
        ("error", "connect [127.0.0.1]:4000: Connection refused", "network.unreachable"),
        ("error", "Timed out waiting 5000ms for recv operation", "network.unreachable"),
        ("crash", "Timed out waiting 5000ms for recv operation", "process.crash"),
        ("error", "Connection closed by peer [10.0.0.7]:4000", "error.unexplained"),
    ],
)
def test_a_failed_test_is_classified_as_a_log_would_be(kind, text, cause):
    assert cause_of(failed_pair(kind, text)) == cause


def test_a_crash_gets_the_fix_of_its_signature():
    trial = failed_pair("crash", "Fatal Python error: Bus error")
    assert "/dev/shm" in fix_for(cause_of(trial), trial)[0]
