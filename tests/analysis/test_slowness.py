"""The verdict on slowness, on simulated jobs that are run with and without each cause."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from timed_jobs import LINES, STACKS, Job

from commsan.analysis.slowness.choice import ranks_to_replay
from commsan.analysis.slowness.clocks import clock_offsets
from commsan.analysis.slowness.history import pace_of, recent_work
from commsan.analysis.slowness.pauses import repeated_pauses
from commsan.analysis.slowness.preparation import prepare
from commsan.analysis.slowness.verdict import explain_slowness
from commsan.model.frames import Frame
from commsan.model.pace import Pace, Pause

DDP = Job()
PIPELINE = Job(data=2, stages=4, microbatches=8, forward_s=0.02, steps=20)
HOSTS = Job(data=4, stages=2, tensor=2, microbatches=4, forward_s=0.03, on_a_host=4, skew_s=500)


def on(ranks, part, seconds, when=lambda step: True):
    return lambda r, step, name: seconds if r in ranks and name == part and when(step) else 0.0


def by_chance(rank, step, name):
    return random.Random(f"{rank}/{step}").uniform(0, 0.4) if name == "forward" else 0.0


def judged(job):
    timeline, step_s = job.run()
    return explain_slowness(timeline), step_s


def alarms(job):
    return [each for each in judged(job)[0].findings if each.severity != "note"]


def tenth(step):
    return step % 10 == 0


@pytest.mark.parametrize(
    ("healthy", "fault", "kind", "ranks", "part"),
    [
        (DDP, {"extra": on({2}, "load_batch", 0.3)}, "rank", (2,), "load_batch"),
        (Job(data=2), {"extra": on({0}, "backward", 0.1)}, "rank", (0,), "backward"),
        (Job(data=8), {"extra": on({1, 6}, "forward", 0.2)}, "rank", (1, 6), "forward"),
        (Job(has_optimizer=False), {"extra": on({3}, "forward", 0.3)}, "rank", (3,), "forward"),
        (PIPELINE, {"extra": on({3}, "forward", 0.05)}, "rank", (3,), "forward"),
        (PIPELINE, {"extra": on({0}, "load_batch", 0.5)}, "rank", (0,), "load_batch"),
        (HOSTS, {"extra": on({5}, "backward", 0.05)}, "rank", (5,), "backward"),
        (HOSTS, {"extra": on({4, 5, 6, 7}, "forward", 0.06)}, "host", (4, 5, 6, 7), "forward"),
        (PIPELINE, {"extra": on({6, 7}, "forward", 0.04)}, "stage", (6, 7), "forward"),
        (PIPELINE, {"extra": on({2, 3}, "backward", 0.04)}, "stage", (2, 3), "backward"),
        (
            replace(PIPELINE, data=1, stages=2, schedule="gpipe"),
            {"extra": on({1}, "forward", 0.06)},
            "stage",
            (1,),
            "forward",
        ),
        (DDP, {"extra": on({0}, "save_checkpoint", 2, tenth)}, "pause", (0,), "save_checkpoint"),
        (DDP, {"extra": on(range(4), "evaluate", 2, tenth)}, "pause", (0, 1, 2, 3), "evaluate"),
        (
            replace(PIPELINE, on_a_host=1, skew_s=9),
            {"slow": lambda ranks, step: 0.06 * (tuple(ranks) == (2, 4))},
            "link",
            (2, 4),
            "communicate",
        ),
    ],
)
def test_each_kind_is_named_with_its_ranks_line_and_gain(healthy, fault, kind, ranks, part):
    job = replace(healthy, steps=41, **fault)
    verdict, slow_s = judged(job)
    (finding,) = verdict.findings
    assert (finding.slowness.kind, finding.ranks, finding.severity) == (kind, ranks, "warning")
    assert (finding.sites[0].function, finding.sites[0].line) == (part, LINES[part])
    assert finding.slowness.gain == pytest.approx(slow_s / healthy.run()[1], rel=0.1)


def test_uneven_work_blames_no_rank_and_gains_what_sharing_it_would():
    verdict, slow_s = judged(Job(data=8, steps=100, extra=by_chance))
    (finding,) = verdict.findings
    assert (finding.slowness.kind, finding.ranks) == ("uneven", ())
    assert finding.sites[0].function == "forward"
    shared_s = Job(data=8, extra=on(range(8), "forward", 0.2)).run()[1]
    assert finding.slowness.gain == pytest.approx(slow_s / shared_s, rel=0.05)


@pytest.mark.parametrize(("forward_s", "pause_s", "chance"), [(0.1, 0.6, 0.06), (1.0, 0.6, 0.2)])
def test_garbage_collection_on_one_rank_after_another(forward_s, pause_s, chance):
    def collects(rank, step):
        return random.Random(f"{rank}/{step}").random() < chance

    def extra(rank, step, part):
        return pause_s if part == "update" and collects(rank, step) else 0.0

    healthy = Job(data=8, steps=60, forward_s=forward_s)
    verdict, slow_s = judged(replace(healthy, extra=extra, collects=collects))
    (finding,) = verdict.findings
    assert finding.slowness.kind == "pause" and "gc.freeze" in finding.fix[0]
    assert finding.ranks == ()
    assert finding.slowness.gain == pytest.approx(slow_s / healthy.run()[1], rel=0.1)


@pytest.mark.parametrize(
    ("fault", "ranks", "part", "words"),
    [
        ({"extra": on({1}, "load_batch", 0.3, lambda s: s > 30)}, (1,), "load_batch", "rank 1"),
        ({"extra": on(range(4), "forward", 0.3, lambda s: s > 30)}, (), "forward", "every rank"),
        ({"slow": lambda ranks, step: 0.15 * (step > 30)}, (), None, "transfer"),
    ],
)
def test_a_job_that_slowed_is_told_from_which_step(fault, ranks, part, words):
    (finding,) = judged(Job(steps=60, **fault))[0].findings
    assert (finding.slowness.kind, finding.ranks, finding.step) == ("slowed", ranks, 31)
    assert [site.function for site in finding.sites[:1]] == ([part] if part else [])
    assert words in finding.summary
    assert finding.slowness.gain == pytest.approx(2, rel=0.05)


def test_in_a_long_run_the_step_is_approximate():
    job = Job(data=2, steps=1000, extra=on({1}, "forward", 0.3, lambda step: step > 700))
    (finding,) = judged(job)[0].findings
    assert abs(finding.step - 701) <= 8 and "since about step" in finding.summary


def test_two_causes_are_listed_by_their_gains():
    loader, saver = on({1}, "load_batch", 0.6), on({0}, "save_checkpoint", 4, tenth)
    verdict, both_s = judged(Job(steps=61, extra=lambda *at: loader(*at) + saver(*at)))
    assert [(f.slowness.kind, f.ranks) for f in verdict.findings] == [
        ("rank", (1,)),
        ("pause", (0,)),
    ]
    gains = [both_s / Job(steps=61, extra=left).run()[1] for left in (saver, loader)]
    assert [f.slowness.gain for f in verdict.findings] == pytest.approx(gains, rel=0.05)


def test_a_cause_that_another_hides_is_listed_after_it():
    first, second = on({1}, "load_batch", 0.6), on({3}, "forward", 0.2)
    findings = judged(Job(data=8, extra=lambda *at: first(*at) + second(*at)))[0].findings
    assert [f.ranks for f in findings] == [(1,), (3,)]
    assert [f.slowness.gain for f in findings] == pytest.approx([0.905 / 0.505, 1], rel=0.02)
    assert "once the other causes are gone, the job runs 1.6" in findings[1].summary


def test_equally_slow_ranks_are_named_apart_if_their_lines_differ():
    first, second = on({1}, "load_batch", 0.6), on({3}, "forward", 0.5)
    findings = judged(Job(extra=lambda *at: first(*at) + second(*at)))[0].findings
    named = [(f.ranks, f.sites[0].function) for f in findings]
    assert named == [((1,), "load_batch"), ((3,), "forward")]


def test_a_rank_that_was_slow_before_the_job_slowed_is_a_cause_of_its_own():
    always, later = on({1}, "load_batch", 0.6), on({1}, "forward", 0.3, lambda step: step > 30)
    findings = judged(Job(steps=60, extra=lambda *at: always(*at) + later(*at)))[0].findings
    named = [(f.slowness.kind, f.sites[0].function) for f in findings]
    assert named == [("rank", "load_batch"), ("slowed", "forward")]


def test_pauses_before_a_job_slowed_count_towards_their_cost():
    saver, later = on({0}, "save_checkpoint", 0.7, tenth), on({1}, "forward", 0.2, lambda s: s > 33)
    job = Job(steps=56, forward_s=0.02, extra=lambda *at: saver(*at) + later(*at))
    assert [each.slowness.kind for each in alarms(job)] == ["slowed", "pause"]


@pytest.mark.parametrize("has_one_line", [True, False])
def test_the_call_of_the_whole_loop_is_never_the_line(has_one_line):
    parts = ("load_batch", "forward", "backward")
    timeline, _ = Job(extra=lambda rank, step, part: 0.5 * (rank == 1 and part in parts)).run()
    kernel = Frame("/job/parts.py", 5, "kernel", "spin()")
    for track in timeline.tracks.values():
        track.calls[-1].frames = (Frame("/job/train.py", 301, "<module>", "dist.barrier()"),)
        for at, sample in enumerate(track.samples):
            if has_one_line and sample.frames:
                track.samples[at] = sample._replace(frames=(kernel, *sample.frames))
        track.step_ends.popitem()
    (finding,) = explain_slowness(timeline).findings
    assert finding.sites[0].function == ("kernel" if has_one_line else "communicate")


def test_a_rank_that_was_slow_for_a_while_is_told_with_those_steps():
    job = Job(steps=60, extra=on({1}, "load_batch", 0.25, lambda step: 20 < step <= 40))
    (finding,) = judged(job)[0].findings
    assert finding.summary.startswith("in steps 21 to 40, rank 1 spends 0.25 s more of each step")


def test_a_slow_ranks_worst_steps_are_no_second_cause():
    def extra(rank, step, part):
        return random.Random(step).uniform(0, 1) if (rank, part) == (1, "load_batch") else 0.0

    verdict, slow_s = judged(Job(steps=60, extra=extra))
    (finding,) = verdict.findings
    assert (finding.slowness.kind, finding.ranks) == ("rank", (1,))
    assert finding.slowness.gain == pytest.approx(slow_s / DDP.run()[1], rel=0.1)


def test_long_batches_that_fall_on_any_rank_seldom_get_one_blamed():
    def findings(seed):
        def extra(rank, step, part):
            lengths = [0, 0, 0.1, 0.2, 0.8] if part == "forward" else [0]
            return random.Random(f"{seed}/{rank}/{step}").choice(lengths)

        return judged(Job(data=2, forward_s=0.03, seed=seed, extra=extra))[0].findings

    kinds = [[each.slowness.kind for each in findings(seed)] for seed in range(20)]
    assert kinds.count(["uneven"]) >= 18


def ring(rank, size):
    calls = [("send", (rank + 1) % size), ("recv", (rank - 1) % size)]
    return calls[::-1] if rank % 2 else calls


def neighbours(rank, size):
    peers = [peer for peer in (rank - 1, rank + 1) if 0 <= peer < size]
    return [(kind, peer) for kind in ("send", "recv") for peer in peers]


def server(rank, size):
    if rank:
        return [("send", 0), ("recv", 0)]
    return [(kind, peer) for kind in ("recv", "send") for peer in range(1, size)]


@pytest.mark.parametrize(
    ("messages", "size"), [(ring, 2), (ring, 4), (neighbours, 4), (server, 3), (server, 4)]
)
def test_messages_among_equals_make_no_pipeline(messages, size):
    class Exchange(Job):
        def program(self, rank, step):
            yield "forward", 0.1
            yield from ((kind, "world", peer) for kind, peer in messages(rank, size))
            yield "step", 0.0

    quiet, healthy_s = judged(Exchange(data=size))
    verdict, slow_s = judged(Exchange(data=size, extra=on({1}, "forward", 0.3)))
    (finding,) = verdict.findings
    assert (finding.slowness.kind, finding.ranks, quiet.findings) == ("rank", (1,), [])
    assert finding.slowness.gain == pytest.approx(slow_s / healthy_s, rel=0.1)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("stages", "heavy"), [(2, 0), (2, 1), (3, 1), (4, 0), (4, 3)])
def test_a_microbatch_is_not_taken_for_a_round(schedule, stages, heavy):
    class OnlyMessages(Job):
        def program(self, rank, step):
            return (part for part in super().program(rank, step) if part[0] != "all_gather")

    healthy = OnlyMessages(
        data=1, stages=stages, microbatches=6, schedule=schedule, steps=14, has_optimizer=False
    )
    verdict, slow_s = judged(replace(healthy, extra=on({heavy}, "forward", 0.4)))
    (finding,) = verdict.findings
    assert (finding.slowness.kind, finding.ranks, alarms(healthy)) == ("stage", (heavy,), [])
    assert finding.slowness.gain == pytest.approx(slow_s / healthy.run()[1], rel=0.1)


def test_a_rare_evaluations_calls_make_no_rounds():
    class Evaluating(Job):
        def program(self, rank, step):
            yield from (("forward", 0.1), ("all_reduce", "world", None), ("step", 0))
            if tenth(step):
                yield from [("evaluate", 0.01), ("all_gather", "world", None)] * 8

    job = Evaluating(has_optimizer=False, extra=on({2}, "forward", 0.3))
    (finding,) = judged(job)[0].findings
    assert (finding.slowness.kind, finding.ranks) == ("rank", (2,))
    assert finding.slowness.step_s == pytest.approx(0.3, rel=0.05)


def test_the_barrier_after_a_checkpoint_ends_no_round():
    class Saving(Job):
        def program(self, rank, step):
            yield from (("forward", 0.1), ("all_reduce", "world", None), ("step", 0))
            if tenth(step):
                yield from (("save_checkpoint", 0), ("barrier", "world", None))

    timeline, _ = Saving(has_optimizer=False, steps=85, extra=on({0}, "save_checkpoint", 1)).run()
    for call in (call for track in timeline.tracks.values() for call in track.calls):
        if call.op.kind == "barrier":
            call.frames = STACKS["update"]
    (finding,) = explain_slowness(timeline).findings
    assert finding.summary.startswith("rank 0 pauses for 1.00 s every 10 steps in save_checkpoint")


def test_like_calls_in_a_burst_make_one_round():
    class Buckets(Job):
        def program(self, rank, step):
            yield from (("forward", 0.1), *[("all_reduce", "world", None)] * 4, ("step", 0))

    job = Buckets(has_optimizer=False, steps=12, extra=on({2}, "forward", 0.3))
    (finding,) = judged(job)[0].findings
    assert (finding.slowness.kind, finding.ranks) == ("rank", (2,))
    assert finding.slowness.step_s == pytest.approx(0.3, rel=0.05)


def test_ranks_that_find_different_branches_for_one_pause_share_it():
    frames = STACKS["forward"]

    def pace(branch):
        steps = (9, 12, 14, 15, 22, 26)
        pauses = (Pause(step=step, extra_s=0.6, frames=frames, branch=branch) for step in steps)
        return Pace(step=30, first_step=2, pauses=tuple(pauses))

    paces = {0: pace(frames[0]), **dict.fromkeys((1, 2, 3), pace(frames[1]))}
    assert repeated_pauses(paces, "host") == []
    alone = {0: paces[0], **dict.fromkeys((1, 2, 3), Pace(step=30, first_step=2))}
    assert [cause.ranks for cause in repeated_pauses(alone, "host")] == [(0,)]


def test_a_slow_network_needs_no_other_route_to_compare_with():
    job = Job(data=2, on_a_host=1, elements=1 << 20, transfer_s=0.4, skew_s=50)
    (finding,) = judged(job)[0].findings
    assert (finding.slowness.kind, finding.hosts) == ("link", ("node0", "node1"))
    assert "10 MB/s" in finding.summary


def test_a_link_that_is_slow_both_ways_is_mended_both_ways():
    healthy = replace(PIPELINE, data=1, stages=2, on_a_host=1, elements=1 << 13)
    verdict, slow_s = judged(replace(healthy, slow=lambda ranks, step: 0.25))
    (finding,) = verdict.findings
    assert (finding.slowness.kind, finding.ranks) == ("link", (0, 1))
    assert finding.slowness.gain == pytest.approx(slow_s / healthy.run()[1], rel=0.1)


@pytest.mark.parametrize(
    "job",
    [
        DDP,
        PIPELINE,
        HOSTS,
        replace(PIPELINE, microbatches=1),  # nearly all bubbles
        replace(PIPELINE, schedule="gpipe", has_optimizer=False),
        Job(extra=on(range(4), "load_batch", 1.0)),
        Job(data=64, steps=12, noise=0.1),
        Job(extra=on({0}, "save_checkpoint", 30, lambda step: step == 20)),
        Job(extra=on({0}, "save_checkpoint", 0.2, tenth)),
        Job(extra=on({1}, "forward", 20, lambda step: step <= 2)),  # it compiles
        Job(extra=on(range(4), "forward", 0.5, lambda step: step < 15)),  # it speeds up
        Job(steps=60, extra=on(range(4), "forward", 0.5, lambda step: 25 < step < 35)),
        Job(data=8, on_a_host=4, elements=1 << 20, transfer_s=0.1),  # 7 parts make 290 MB/s
        Job(data=2, elements=1 << 20, transfer_s=0.4),  # one host has no link to blame
        replace(
            PIPELINE, on_a_host=4, slow=lambda ranks, step: 0.02 * (min(ranks) < 4 <= max(ranks))
        ),
        Job(data=8, extra=by_chance, starved=lambda rank: 0.5),
    ],
)
def test_jobs_that_only_resemble_a_fault_stay_quiet(job):
    assert alarms(job) == []


def test_a_rank_that_waits_for_a_processor_is_a_note_unless_its_whole_host_does():
    job = Job(extra=on({2, 3}, "forward", 0.3), starved=lambda rank: 0.5 * (rank >= 2))
    (note,) = judged(job)[0].findings
    assert (note.severity, note.ranks, note.sites) == ("note", (2, 3), ())
    (warning,) = alarms(replace(job, on_a_host=2))
    assert (warning.slowness.kind, warning.hosts) == ("host", ("node1",))
    assert "processor" in warning.summary


def test_a_step_is_split_into_work_waiting_and_transfer():
    job = Job(data=2, transfer_s=0.05, extra=on({1}, "load_batch", 0.2))
    timing = judged(job)[0].timing
    split = [(row.work_s, row.waiting_s, row.transfer_s) for row in timing.ranks]
    assert split[0] == pytest.approx((0.303, 0.2, 0.1), abs=0.005)
    assert split[1] == pytest.approx((0.503, 0.0, 0.1), abs=0.005)
    assert timing.slowdown == pytest.approx(0.603 / 0.503, rel=0.02)


@pytest.mark.parametrize(
    ("extra", "kind", "ranks"),
    [
        (on({77}, "forward", 0.3), "rank", (77,)),
        (on(range(64, 72), "forward", 0.3), "host", tuple(range(64, 72))),
        (on(range(96, 128), "backward", 0.5), "stage", tuple(range(96, 128))),
    ],
)
def test_a_large_world_is_judged_from_a_few_of_its_ranks(extra, kind, ranks):
    healthy = Job(data=16, stages=4, tensor=2, microbatches=2, forward_s=0.1, steps=14)
    timeline, slow_s = replace(healthy, extra=extra).run()
    timeline.messages = prepare(timeline).timeline.messages
    paces = {rank: pace_of(track, True) for rank, track in timeline.tracks.items()}
    chosen = ranks_to_replay(recent_work(paces), timeline.groups, timeline.messages, most=48)
    assert len(chosen) <= 48
    timeline.tracks = {rank: timeline.tracks[rank] for rank in chosen}
    (finding,) = explain_slowness(timeline, paces).findings
    assert (finding.slowness.kind, finding.ranks) == (kind, ranks)
    assert finding.slowness.gain == pytest.approx(slow_s / healthy.run()[1], rel=0.1)


JOBS = st.builds(
    Job,
    data=st.integers(2, 3),
    stages=st.integers(1, 3),
    tensor=st.integers(1, 2),
    microbatches=st.integers(1, 3),
    schedule=st.sampled_from(["1f1b", "gpipe"]),
    steps=st.just(10),
    noise=st.floats(0, 0.9),
    on_a_host=st.integers(1, 4),
    skew_s=st.sampled_from([0, 900]),
    seed=st.integers(0, 99),
)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(JOBS)
def test_a_replay_gives_back_the_recorded_times_whatever_the_clocks(job):
    timeline, _ = job.run()
    tracks = timeline.tracks.values()
    times = prepare(timeline).replay(0).step_times()
    for step, took in times.items():
        recorded = sum(each.step_ends[step] - each.step_ends[step - 1] for each in tracks)
        assert took == pytest.approx(recorded / len(tracks) / 1e9, abs=1e-4)
    offsets, true = clock_offsets(timeline), replace(job, skew_s=0).run()[0]
    errors = [t.step_ends[5] - offsets[t.clock] - true.tracks[t.rank].step_ends[5] for t in tracks]
    assert max(errors) - min(errors) < 10_000
