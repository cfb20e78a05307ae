"""Slowness from dumps that have timings."""

import math
import os
import pickle
import random
import subprocess
import sys
import tarfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
from simulated_devices import Watchdog, pipelined, sharded

from commsan import diagnose
from commsan.analysis.dump_times.kernels import place_kernels
from commsan.analysis.slowness.history import column, pace_of
from commsan.model.tracks import TimedCall, Track
from commsan.readers.dumps.assembly import assemble
from commsan.readers.dumps.digest import digest

JOB = Path(__file__).with_name("gloo_slow_job.py")
# That job's dumps of 30 steps on torch 2.16.0: with rank 1 slow, and with no rank slow.
GLOO = Path(__file__).with_name("gloo_timed_torch_2.16.tar.gz")
GENERATOR = Path(__file__).parents[2] / "benchmarks" / "make_dumps.py"
SLOW_GPU, HEAVY_STAGE = {"speeds": {3: 1.5}}, {"weights": {2: 1.6}}
CAUSES = {
    "slow GPU": (sharded, SLOW_GPU, "rank", (3,)),
    "slow GPU, host ahead": (partial(sharded, syncs=False), SLOW_GPU, "rank", (3,)),
    "steps shorter than a poll": (
        partial(sharded, 4, layer_s=0.004, steps=90),
        SLOW_GPU,
        "rank",
        (3,),
    ),
    "slow GPU, overlapping kernels": (partial(sharded, overlaps=True), SLOW_GPU, "rank", (3,)),
    "two slow GPUs": (sharded, {"speeds": {2: 1.5, 3: 1.5}}, "rank", (2, 3)),
    "slow loader": (sharded, {"delay_s": lambda rank, _: 0.3 * (rank == 5)}, "rank", (5,)),
    "heavy stage": (partial(pipelined, steps=56), HEAVY_STAGE, "stage", (4, 5)),
    "heavy stage, eager sends": (
        partial(pipelined, is_batched=False, steps=50),
        HEAVY_STAGE,
        "stage",
        (4, 5),
    ),
    "one rank's pause": (
        partial(sharded, 4, steps=50),
        {"delay_s": lambda rank, step: 2.0 * (step % 10 == 5 and rank == 0)},
        "pause",
        (0,),
    ),
    "every rank's pause": (
        partial(sharded, 4, steps=50),
        {"delay_s": lambda _, step: 2.0 * (step % 10 == 5)},
        "pause",
        (0, 1, 2, 3),
    ),
}
HEALTHY = {
    "evenly slow": partial(sharded, layer_s=0.1),
    "host ahead": partial(sharded, syncs=False),
    "overlapping kernels": partial(sharded, overlaps=True),
    "steps shorter than a poll": partial(sharded, 2, layer_s=0.002, steps=200),
    "one pause": partial(sharded, 4, delay_s=lambda rank, step: 5.0 * (step == 15 and rank == 1)),
    "bubbles": partial(pipelined, microbatches=4),
    "bubbles, eager sends": partial(pipelined, is_batched=False),
}


def wrapped(devices, **options):
    """Each rank has a clock of its own, and the rings of a pipeline begin at different calls."""
    shortest = len(Watchdog(devices, 10**6).dump(0)["entries"])
    return Watchdog(devices, shortest * 9 // 10 + 1, **{"skew_s": 3.0} | options)


def causes(report):
    return [
        (each.slowness.kind if each.slowness else each.cause, each.ranks)
        for each in report.findings
    ]


def edit(file, change):
    dump = pickle.loads(file.read_bytes())
    change(dump["entries"])
    file.write_bytes(pickle.dumps(dump, 2))


@pytest.mark.parametrize("name", CAUSES)
def test_a_cause_gets_its_kind_its_ranks_and_its_gain(tmp_path, name):
    job, cause, kind, ranks = CAUSES[name]
    slow = job(**cause)
    report = diagnose(wrapped(slow).write(tmp_path))
    assert causes(report) == [(kind, ranks)]
    assert report.findings[0].severity == "warning"
    assert report.findings[0].slowness.gain == pytest.approx(slow.seconds / job().seconds, rel=0.1)
    assert (report.timing.source, report.timing.is_inferred) == ("device", True)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_timed_and_not_blamed(tmp_path, name):
    job = HEALTHY[name]()
    report = diagnose(wrapped(job).write(tmp_path))
    assert (report.findings, report.gaps) == ((), ())
    step_s = sum(report.timing.step_s) / len(report.timing.step_s)
    assert step_s == pytest.approx(job.seconds / job.steps, rel=0.1)


@pytest.mark.parametrize("ring", [150, 300, 550])
@pytest.mark.parametrize(
    "job",
    [
        partial(sharded, 4, layers=32, layer_s=0.05, delay_s=lambda *_: 2.0, steps=6),
        partial(pipelined, width=1, microbatches=48, forward_s=0.05, steps=6),
        partial(pipelined, width=1, microbatches=48, forward_s=0.05, steps=6, is_batched=False),
    ],
)
def test_layers_and_microbatches_do_not_pass_for_steps(tmp_path, job, ring):
    assert diagnose(Watchdog(job(), ring, skew_s=3.0).write(tmp_path)).findings == ()


def test_a_slow_rank_shows_in_a_ring_of_two_steps(tmp_path):
    job = sharded(layers=32, layer_s=0.05, steps=3, **SLOW_GPU)
    assert causes(diagnose(Watchdog(job, 260).write(tmp_path))) == [("rank", (3,))]


def test_the_line_is_the_call_that_the_rank_comes_late_to(tmp_path):
    job = sharded(4, delay_s=lambda rank, _: 0.3 * (rank == 1))
    (finding,) = diagnose(wrapped(job).write(tmp_path)).findings
    assert [(site.file, site.line, site.rank) for site in finding.sites] == [("train.py", 20, 1)]


@pytest.mark.parametrize("seed", range(6))
def test_kernels_keep_their_lengths_and_their_order_and_end_together(seed):
    rng = random.Random(seed)
    job = sharded(4, speeds={rng.randrange(4): rng.uniform(1, 2)}, syncs=seed % 2, seed=seed)
    watchdog = Watchdog(job, skew_s=1.0)
    dumps = {f"rank_{r}": digest(pickle.dumps(watchdog.dump(r))) for r in range(4)}
    times = assemble(dumps, [], []).times
    timeline = times.read(range(4), 10**6)
    place_kernels(timeline, times.poll_ns)
    for rank, track in timeline.tracks.items():
        assert all(one.ended <= two.issued for one, two in pairwise(track.calls))
        for call, kernel in zip(track.calls[::-1], job.kernels[rank][::-1], strict=False):
            assert abs(call.ended - call.issued - (kernel.end - kernel.start) * 1e9) < 1000
            assert abs(call.ended - watchdog.clock_ns(rank, kernel.end)) < 1.5 * times.poll_ns
    first, other = (
        [c.ended for c in timeline.tracks[r].calls[-200:] if c.frames[0].line == 40] for r in (0, 3)
    )
    assert len({one - two for one, two in zip(first, other, strict=True)}) == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_watchdog_that_looks_once_a_second_invents_no_pause(tmp_path, seed):
    job = partial(sharded, 4, layer_s=0.008, steps=120, seed=seed)
    report = diagnose(wrapped(job(), backend="nccl2").write(tmp_path / "healthy"))
    assert (report.findings, report.timing.source) == ((), "device")


def test_nccl2_names_a_slow_rank(tmp_path):
    report = diagnose(wrapped(sharded(**SLOW_GPU), backend="nccl2").write(tmp_path))
    assert causes(report) == [("rank", (3,))]


def test_dumps_that_were_taken_at_different_moments_of_a_running_job(tmp_path):
    watchdog = Watchdog(sharded(**SLOW_GPU), 300, cut_s=lambda rank: 10 + 0.2 * rank)
    assert causes(diagnose(watchdog.write(tmp_path))) == [("rank", (3,))]


def test_no_rank_is_blamed_for_a_slow_one_that_left_no_dump(tmp_path):
    wrapped(sharded(**SLOW_GPU)).write(tmp_path, [0, 1, 2, 4, 5, 6, 7])
    assert not any(finding.ranks for finding in diagnose(tmp_path).findings)


@pytest.mark.parametrize(
    ("watchdog", "reason"),
    [
        (lambda: Watchdog(sharded(**SLOW_GPU), is_timed=False), "TORCH_NCCL_ENABLE_TIMING=1"),
        (lambda: Watchdog(sharded(**SLOW_GPU), ring=10), "cover only"),
        (lambda: Watchdog(sharded(**SLOW_GPU, layer_s=0.2), ring=20), "too few rounds"),
        (lambda: Watchdog(pipelined(**HEAVY_STAGE), backend="nccl2"), "waited for messages"),
    ],
)
def test_dumps_that_cannot_show_slowness_say_why(tmp_path, watchdog, reason):
    report = diagnose(watchdog().write(tmp_path))
    assert (report.findings, report.timing) == ((), None)
    assert reason in f"{report.gaps[-1].summary} {report.gaps[-1].remedy}"


def test_messages_are_not_paired_by_guessing(tmp_path):
    def without_collectives(entries):
        entries[:] = [entry for entry in entries if entry["is_p2p"]]

    for file in wrapped(pipelined(width=1, **HEAVY_STAGE)).write(tmp_path).iterdir():
        edit(file, without_collectives)
    report = diagnose(tmp_path)
    assert report.findings == ()
    assert "pair sends" in report.gaps[-1].summary


@pytest.mark.parametrize(("fault", "slowness"), [("missing-rank", [("rank", (5,))]), ("dtype", [])])
def test_timings_change_nothing_in_an_error(tmp_path, fault, slowness):
    reports = []
    for flags in ([], ["--timed"]):
        for file in tmp_path.iterdir():
            file.unlink()
        options = ["--ranks=8", "--culprit=5", f"--fault={fault}", *flags]
        subprocess.run([sys.executable, GENERATOR, tmp_path, *options], check=True)
        reports.append(diagnose(tmp_path))
    plain, timed = reports
    assert (timed.findings[:1], causes(timed)[1:]) == (plain.findings, slowness)
    assert (timed.action, timed.ranks, timed.gaps) == (plain.action, plain.ranks, plain.gaps)


def test_a_large_world_is_judged_by_some_of_its_ranks(tmp_path):
    job = sharded(144, 4, speeds={77: 2.0}, steps=10)
    report = diagnose(Watchdog(job, skew_s=1.0).write(tmp_path))
    assert causes(report) == [("rank", (77,))]
    assert sum(len(each.ranks) for each in report.timing.ranks) < 144


@pytest.mark.parametrize("key", ["duration_ms", "time_discovered_completed_ns", "time_created_ns"])
def test_times_that_make_no_sense_cost_nothing_else(tmp_path, key):
    rng, watchdog = random.Random(key), Watchdog(sharded(2, steps=12))
    odd = [0, -1, 1, 2**62] + [None, math.nan, math.inf, 1e30, 2**70] * ("created" not in key)
    for value in odd:
        for at in (rng.choice([0, -1]), rng.randrange(100)):
            file = watchdog.write(tmp_path) / "nccl_trace_rank_1"
            edit(file, lambda entries: entries[at].update({key: value}))  # noqa: B023
            assert "2 dumps" in diagnose(tmp_path).scope


def test_a_kernel_within_another_takes_nothing_from_the_wait():
    spans = [(10, 90), (20, 30)]
    calls = [TimedCall(None, 1, (), a * 10**6, a * 10**6, b * 10**6) for a, b in spans]
    track = Track(rank=0, calls=calls, step_ends={1: 1, 2: 10**8})
    assert column(pace_of(track, False).totals, "blocked")[0] == pytest.approx(0.08)


def test_gloo_on_torch_2_16(tmp_path):
    with tarfile.open(GLOO) as archive:
        archive.extractall(tmp_path, filter="data")
    slow, healthy = diagnose(tmp_path / "slow"), diagnose(tmp_path / "healthy")
    assert (causes(slow), causes(healthy)) == ([("rank", (1,))], [])
    assert slow.timing.source == healthy.timing.source == "host"
    (finding,) = slow.findings
    assert finding.slowness.step_s == pytest.approx(0.1, rel=0.1)
    assert JOB.read_text().splitlines()[finding.sites[0].line - 1].endswith("# late")


@pytest.mark.frameworks
def test_gloo_here(tmp_path):
    pytest.importorskip("torch")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "2000"}
    subprocess.run(
        [sys.executable, JOB, tmp_path / "out", "1", "3"], env=env, check=True, timeout=200
    )
    report = diagnose(tmp_path / "out")
    assert report.findings == ()
    assert "slowness" in report.gaps[-1].summary
