"""Snapshots of several nodes and moments, written here as the collector would."""

import json
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_dumps import Recorder
from simulated_jobs import Job, call

from commsan import InputError, diagnose
from commsan.model.frames import Frame
from commsan.model.snapshot import ProcessSample, RankProcess, SampledThread, Snapshot

C10D = "/venv/site-packages/torch/distributed/distributed_c10d.py"
AUTOGRAD = "/venv/site-packages/torch/autograd/graph.py"
WAIT = (Frame(C10D, 9, "all_reduce"), Frame("train.py", 30, "main"))
LOAD = (Frame("train.py", 12, "load"),)
# A stack, then what grows each second: its place, its wakeups, its CPU time and its bytes.
KINDS = {
    "waits": (WAIT, 0, 0, 0, 0),
    "waits in backward": ((Frame(AUTOGRAD, 7, "_engine_run_backward"), *WAIT[1:]), 0, 0, 0, 0),
    "waits on a handle": ((Frame("train.py", 40, "main", "work.wait()"),), 0, 0, 0, 0),
    "spins in a call": (WAIT, 0, 900, 1, 0),
    "spins on a result": ((Frame("train.py", 50, "main", "loss.item()"),), 0, 0, 1, 0),
    "waits each step": (WAIT, 0, 1, 0, 0),
    "counts steps": (WAIT, 1, 1, 0, 0),
    "sleeps": (LOAD, 0, 0, 0, 0),
    "polls": (LOAD, 0, 1, 0, 0),
    "computes": (LOAD, 0, 0, 1, 0),
    "compiles": (LOAD, 0, 0, 4, 0),
    "writes": (LOAD, 0, 50, 0, 10**7),
    "evaluates": (LOAD, 1, 1, 0, 0),
}


def process(rank, kind, at, started, nccl):
    frames, place, wakeups, cpu, io = KINDS[kind]
    samples = tuple(
        ProcessSample(
            time_s=t,
            state="running" if cpu and kind != "compiles" else "sleeping",
            stack_hash=f"{frames[0].line}/{place * t}",
            wakeups=wakeups * t,
            cpu_s=cpu * t,
            io_bytes=io * t,
        )
        for t in range(at - 20, at + 1, 2)
    )
    stacks = ((SampledThread(frames=frames, main=True),),) * 2
    return RankProcess(
        pid=started + rank,
        started_s=started,
        rank=rank,
        uses_nccl=nccl,
        samples=samples,
        stacks=stacks,
    )


def take(folder, kinds, *, at=1000, started=100, nccl=False, job="7//", nodes=None, ras=()):
    """Two ranks to a node."""
    for node in nodes or range((len(kinds) + 1) // 2):
        ranks = list(enumerate(kinds))[2 * node : 2 * node + 2]
        taken = Snapshot(
            job=job,
            host=f"gpu{node}",
            time_s=at,
            world_size=len(kinds),
            processes=tuple(process(rank, kind, at, started, nccl) for rank, kind in ranks),
            ras=ras,
        )
        (folder / f"{job[0]}-{node}-{at}.json").write_bytes(msgspec.json.encode(taken))


def verdict(folder):
    return [(f.cause, f.severity, f.certainty, f.ranks) for f in diagnose(folder).findings]


def missing(*ranks, certainty="likely"):
    return [("collective.missing-rank", "error", certainty, ranks)]


def slow(*ranks):
    return [("process.slow", "warning", "possible", ranks)]


@pytest.mark.parametrize(
    ("kinds", "nccl", "expected"),
    [
        (["waits", "waits", "polls", "waits"], False, missing(2)),
        (["waits", "sleeps", "sleeps", "sleeps"], False, missing(1, 2, 3)),
        (["waits in backward", "sleeps"], False, missing(1)),
        (["sleeps", "waits on a handle"], False, missing(0)),
        (["spins in a call"] * 3 + ["sleeps"], True, missing(3)),
        (["spins on a result"] * 3 + ["sleeps"], True, missing(3, certainty="possible")),
        (["spins on a result"] * 3 + ["polls"], True, missing(3, certainty="possible")),
        (["waits"] * 4, False, [("timeout.unexplained", "error", "possible", ())]),
        (["sleeps"] * 4, False, [("timeout.unexplained", "warning", "possible", ())]),
        (["computes", "waits", "waits"], False, slow(0)),
        (["writes", "spins in a call", "spins in a call"], True, slow(0)),
        (["compiles", "spins in a call", "spins in a call"], True, slow(0)),
        (["computes", "spins in a call"], True, [("collective.missing-rank", *slow(0)[0][1:])]),
        (["evaluates", "waits"], False, slow(0)),
        (["writes", "polls", "waits", "waits"], False, slow(0)),
        (["waits each step", "polls"], False, []),
        (["counts steps", "counts steps", "evaluates"], True, []),
        (["spins on a result"] * 3 + ["writes"], True, []),
        (["computes"] * 4, False, []),
    ],
)
def test_stuck_is_told_from_slow(tmp_path, kinds, nccl, expected):
    take(tmp_path, kinds, nccl=nccl)
    assert verdict(tmp_path) == expected


def test_the_culprits_host_is_named_among_many(tmp_path):
    take(tmp_path, ["waits"] * 37 + ["sleeps"] + ["waits"] * 26)
    report = diagnose(tmp_path)
    assert (report.root_cause.hosts, report.action) == (("gpu18",), "unknown")
    assert report.scope == "32 snapshots of 64 ranks"


def test_a_node_that_was_not_visited_is_a_gap_and_never_the_culprit(tmp_path):
    take(tmp_path, ["waits", "waits", "sleeps", "waits", "computes", "waits"], nodes=[0])
    assert verdict(tmp_path) == [("timeout.unexplained", "warning", "possible", ())]
    assert diagnose(tmp_path).gaps[0].ranks == (2, 3, 4, 5)
    take(tmp_path, ["waits", "waits", "sleeps", "waits", "computes", "waits"], nodes=[1])
    assert verdict(tmp_path) == missing(2, certainty="possible")


def test_a_later_snapshot_acquits_or_convicts(tmp_path):
    take(tmp_path, ["waits", "sleeps"])
    take(tmp_path, ["counts steps", "evaluates"], at=1100)
    assert verdict(tmp_path) == []
    take(tmp_path, ["waits", "computes"], at=1200)
    assert verdict(tmp_path) == slow(1)
    take(tmp_path, ["waits", "computes"], at=1800)
    assert verdict(tmp_path) == missing(1)


@pytest.mark.parametrize("job", ["7//", "8//"])
def test_an_earlier_job_or_attempt_is_not_held_against_this_one(tmp_path, job):
    take(tmp_path, ["waits", "waits", "sleeps", "waits"])
    take(tmp_path, ["counts steps"] * 4, at=1300, started=1200, job=job, nodes=[0])
    assert verdict(tmp_path) == []
    assert diagnose(tmp_path).gaps[-1].summary.startswith("2 snapshots of another job")


def test_of_two_jobs_on_a_node_the_hung_one_is_explained(tmp_path):
    take(tmp_path, ["waits", "sleeps"])
    take(tmp_path, ["counts steps"] * 2, at=1001, job="8//")
    assert verdict(tmp_path) == missing(1)


@pytest.mark.parametrize(
    ("kind", "dumped_at", "errors"),
    [("sleeps", 990, 1), ("computes", 990, 0), ("evaluates", 990, 0), ("evaluates", 2000, 1)],
)
def test_dumps_blame_a_busy_rank_only_if_they_are_of_a_later_timeout(
    tmp_path, kind, dumped_at, errors
):
    job = Job([[call("all_reduce")] * 2] * 3, frozen={1: 1})
    Recorder(job, start_ns=dumped_at * 10**9).write(tmp_path)
    take(tmp_path, ["spins on a result", kind, "spins on a result"], nccl=True)
    assert [f[3] for f in verdict(tmp_path) if f[1] == "error"] == [(1,)] * errors


def test_format_1_still_opens():
    root = diagnose(Path(__file__).with_name("format_1.json")).root_cause
    assert (root.ranks, root.hosts, root.pods) == ((1,), ("node-7",), ("train-0",))
    assert (root.sites[0].line, root.sites[0].code) == (12, "time.sleep(1)")


def test_a_snapshot_that_was_reordered_and_pasted_gives_the_same_verdict(tmp_path):
    document = json.loads(Path(__file__).with_name("format_1.json").read_text())
    text = json.dumps(dict(reversed(document.items())), indent=4)
    (tmp_path / "pasted.txt").write_text(f"```json\n{text}\n```\n", "utf-16", newline="\r\n")
    assert verdict(tmp_path) == missing(1)


def test_a_newer_or_damaged_snapshot_is_named_and_the_rest_are_read(tmp_path):
    (tmp_path / "new.json").write_text('{"commsan_snapshot": 2, "job": []}')
    with pytest.raises(InputError, match=r"new\.json is a snapshot of format 2"):
        diagnose(tmp_path)
    take(tmp_path, ["waits", "sleeps", "waits", "waits"])
    cut = tmp_path / "7-1-1000.json"
    cut.write_bytes(cut.read_bytes()[:300])
    assert verdict(tmp_path) == missing(1, certainty="possible")
    assert str(cut) in {gap.file for gap in diagnose(tmp_path).gaps}


def paths_in(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from paths_in(node[key], (*path, key))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.data())
def test_any_edit_gives_a_report_or_a_clear_error(data):
    document = json.loads(Path(__file__).with_name("format_1.json").read_text())
    for _ in range(2):
        *parents, last = data.draw(st.sampled_from(list(paths_in(document))[1:]))
        node = document
        for key in parents:
            node = node[key]
        numbers = st.sampled_from([0, -1, 10**12])
        node[last] = data.draw(numbers) if type(node[last]) is int else type(node[last])()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "snapshot.json").write_text(json.dumps(document))
        try:
            assert diagnose(folder).scope
        except InputError as error:
            assert "snapshot.json" in str(error)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=5), st.booleans())
def test_no_job_is_in_error_while_one_rank_gets_on(kinds, nccl):
    with tempfile.TemporaryDirectory() as folder:
        take(Path(folder), [*kinds, "evaluates"], nccl=nccl)
        assert diagnose(folder).root_cause is None


def ras_report(*counts):
    ranks = [
        {
            "rank": rank,
            "host": "10.0.0.1",
            "pid": 100 + rank,
            "status": {"init_state": 0, "async_error": 0},
            "collective_counts": {"AllReduce": count},
        }
        for rank, count in enumerate(counts)
    ]
    communicator = {"hash": "0x1", "size": 2, "ranks_count": 2, "ranks": ranks}
    about = {"nccl_version": "2.28.9", "communicators_count": 1}
    return json.dumps({**about, "communicators": [communicator]}, indent=2)


@pytest.mark.parametrize(("later", "is_hung"), [((10, 9), False), ((10, 8), True), ((9, 8), True)])
def test_ranks_that_look_stuck_are_not_while_all_their_counts_grow(later, is_hung, tmp_path):
    reports = ras_report(9, 8), ras_report(*later)
    take(tmp_path, ["spins on a result", "polls"], nccl=True, ras=reports)

    assert bool(verdict(tmp_path)) == is_hung
