"""Simulated jobs with pipeline stages, whole and with evidence taken away."""

import pickle
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_dumps import START_NS, Recorder, pipeline
from simulated_jobs import Job, call

from commsan import diagnose
from commsan.readers.dumps.batches import resolve_batches

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
FAULTS = ("freeze", "dtype", "shape", "skip", "none")


def faulty(fault, culprit, position, stages=3, width=3, steps=6):
    programs, groups = pipeline(stages, width, steps)
    program = programs[culprit]
    position %= len(program)
    if fault in ("dtype", "shape"):
        odd = (
            call("all_reduce", dtype="int32") if fault == "dtype" else call("all_reduce", shape=[7])
        )
        program[position] = program[position] | {key: odd[key] for key in ("inputs", "outputs")}
    elif fault == "skip":
        del program[position]
    frozen = {culprit: position} if fault == "freeze" else {}
    return Job(programs, groups, clashes_hang=True, frozen=frozen)


def errors(folder):
    return [f for f in diagnose(folder).findings if f.severity == "error"]


recorders = st.fixed_dictionaries(
    {
        "lookahead": st.sampled_from([0, 3, 40]),
        "ring": st.sampled_from([2000, 90, 17]),
        "active_only": st.booleans(),
        "batched": st.booleans(),
    }
)


@seeded
@given(st.integers(0, 8), st.integers(0, 41), recorders)
def test_a_rank_that_stops_is_the_one_blamed(culprit, position, options):
    options["ring"] = max(options["ring"], 2 * options["lookahead"] + 4)
    with tempfile.TemporaryDirectory() as folder:
        found = errors(Recorder(faulty("freeze", culprit, position), **options).write(Path(folder)))
    assert [finding.ranks for finding in found] == [(culprit,)]


@seeded
@given(st.sampled_from(["dtype", "shape"]), st.integers(0, 8), st.integers(0, 41), recorders)
def test_a_wrong_tensor_is_found(fault, culprit, position, options):
    options["ring"] = max(options["ring"], 2 * options["lookahead"] + 4)
    with tempfile.TemporaryDirectory() as folder:
        (found,) = errors(Recorder(faulty(fault, culprit, position), **options).write(Path(folder)))
    assert found.cause.endswith("-mismatch")
    assert culprit in found.ranks
    assert len(found.ranks) == (2 if found.cause.startswith("p2p") else 1)


@settings(seeded, max_examples=100)
@given(st.sampled_from(FAULTS), st.integers(0, 8), st.integers(0, 41), recorders, st.data())
def test_removing_evidence_never_proves_an_innocent_rank_guilty(
    fault, culprit, position, options, data
):
    job = faulty(fault, culprit, position)
    losses = st.dictionaries(st.integers(0, 8), st.sampled_from(["gone", "cut", "wrapped"]))
    with tempfile.TemporaryDirectory() as folder:
        Recorder(job, **options).write(Path(folder))
        for rank, loss in list(data.draw(losses).items())[:8]:
            file = Path(folder, f"nccl_trace_rank_{rank}")
            if loss == "gone":
                file.unlink()
            elif loss == "cut":
                file.write_bytes(file.read_bytes()[:-20])
            else:
                file.write_bytes(pickle.dumps(Recorder(job, **options | {"ring": 5}).dump(rank), 2))
        found = errors(folder)
    assert fault != "none" or not found
    for finding in (each for each in found if each.certainty == "proven"):
        # Nothing tells the two ends of a message apart, so both are named.
        assert culprit in finding.ranks
        assert len(finding.ranks) == (2 if finding.cause.startswith("p2p") else 1)


@pytest.mark.parametrize("active_only", [False, True])
def test_several_ranks_that_stop_are_one_finding(tmp_path, active_only):
    job = Job(*pipeline(2, 4, 4), frozen={1: 5, 3: 5})
    (finding,) = errors(Recorder(job, lookahead=4, active_only=active_only).write(tmp_path))
    assert (finding.cause, finding.ranks) == ("collective.missing-rank", (1, 3))


def test_a_message_that_completed_with_the_wrong_dtype_is_found(tmp_path):
    programs, groups = pipeline(2, 2, 40)
    programs[1][1] = programs[1][1] | {"inputs": call("send", dtype="int64")["inputs"]}
    (finding,) = errors(Recorder(Job(programs, groups), batched=True).write(tmp_path))
    assert (finding.summary, finding.certainty) == (
        "rank 1 sends int64, rank 3 receives float32",
        "proven",
    )


def test_a_mismatch_that_completed_long_ago_is_found(tmp_path):
    usual = [call("all_reduce")] * 500
    odd = [*usual[:99], call("all_reduce", dtype="int32", line=77), *usual[100:]]
    (finding,) = errors(Recorder(Job([usual, usual, odd])).write(tmp_path))
    assert (finding.ranks, finding.sites[0].line) == ((2,), 77)
    assert finding.context[0].endswith("collective 100")


@pytest.mark.parametrize(("lookahead", "certainty"), [(0, "likely"), (5, "likely")])
def test_groups_used_in_another_order_are_a_cycle(tmp_path, lookahead, certainty):
    order = [call("all_reduce", "dense"), call("all_reduce", "expert")]
    job = Job([order, order[::-1], order], {"dense": range(3), "expert": range(3)})
    (finding,) = errors(Recorder(job, lookahead).write(tmp_path))
    assert (finding.cause, finding.ranks, finding.certainty) == ("deadlock.cycle", (1,), certainty)


def stuck_in_second_call(tmp_path, states):
    """Write dumps in which every rank has issued a second all_reduce, now in the given state."""
    recorder = Recorder(Job([[call("all_reduce")] * 2] * len(states)))
    for rank, state in enumerate(states):
        dump = recorder.dump(rank)
        dump["entries"][1] |= state if isinstance(state, dict) else {"state": state}
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(dump))
    return [(f.cause, f.ranks, "fabric" in f.summary) for f in errors(tmp_path)]


def test_if_all_entered_and_none_finished_the_fabric_is_suspect(tmp_path):
    assert stuck_in_second_call(tmp_path, ["scheduled"] * 4) == [("timeout.unexplained", (), True)]


def test_a_call_that_ended_only_by_abort_is_unfinished(tmp_path):
    aborted = {"time_discovered_completed_ns": START_NS + 601 * 10**9}
    assert stuck_in_second_call(tmp_path, [aborted] * 2) == [("timeout.unexplained", (), True)]


@pytest.mark.parametrize("peers", ["completed", "started"])
def test_a_device_that_is_behind_its_peers_has_stalled(tmp_path, peers):
    states = [peers, peers, "scheduled", peers]
    assert stuck_in_second_call(tmp_path, states) == [("device.stalled", (2,), False)]


def test_dumps_of_a_running_job_taken_in_turn_show_no_hang(tmp_path):
    for rank in range(4):
        job = Job([[call("all_reduce")] * 50] * 4, frozen={(rank + 1) % 4: 10 + 5 * rank})
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(Recorder(job).dump(rank)))
    report = diagnose(tmp_path)
    assert report.findings == ()
    assert "still moved" in report.gaps[0].summary


def test_groups_whose_members_disagree_were_created_in_another_order(tmp_path):
    recorder = Recorder(Job(*pipeline(2, 3, 1)))
    for rank in range(6):
        dump = recorder.dump(rank)
        if rank == 2:
            dump["pg_config"]["1"]["ranks"] = "[1, 2]"
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(dump))
    assert [(f.cause, f.ranks) for f in errors(tmp_path)] == [("group.creation-mismatch", (2,))]


@pytest.mark.parametrize("innocent", [0, 3, 7])
def test_a_stage_that_waits_unseen_for_the_culprit_is_not_blamed(tmp_path, innocent):
    cut = Recorder(faulty("freeze", 6, 9)).write(tmp_path) / f"nccl_trace_rank_{innocent}"
    cut.write_bytes(cut.read_bytes()[:-20])
    assert [finding.ranks for finding in errors(tmp_path)] == [(6,)]


@pytest.mark.parametrize("kind", ["all_reduce", "all_to_all"])
@pytest.mark.parametrize("noticed", range(6, 14))
@pytest.mark.parametrize("active_only", [False, True])
def test_a_rank_that_stops_noticing_completions_is_found(tmp_path, noticed, active_only, kind):
    """After a device error, its first unfinished entry may be a message as well as a collective."""
    options = {"lookahead": 8, "active_only": active_only}
    programs, groups = pipeline(3, 2, 6)
    programs = [[c if "peer" in c else c | {"kind": kind} for c in calls] for calls in programs]
    Recorder(Job(programs, groups, frozen={2: 18}), **options).write(tmp_path)
    stale = Recorder(Job(programs, groups, frozen={2: 18}), **options | {"lookahead": 18})
    stale.job.done[2] = noticed
    (tmp_path / "nccl_trace_rank_2").write_bytes(pickle.dumps(stale.dump(2)))
    assert [(f.cause, f.ranks) for f in errors(tmp_path)] == [("device.stalled", (2,))]


@pytest.mark.parametrize(("passed", "shape"), [({2, 3}, [4]), ({1, 2, 3}, [0])])
def test_an_all_to_all_that_did_not_need_a_rank_says_nothing_of_it(tmp_path, passed, shape):
    """Rank 0 waits for rank 4, with an exchange behind that some of its members got through."""
    exchange = call("all_to_all", "ep", shape)
    programs = [[call("all_reduce", "dp"), exchange], *[[exchange]] * 3, [call("all_reduce", "dp")]]
    job = Job(programs, {"dp": [0, 4], "ep": range(4)}, frozen={4: 0})
    for rank in passed:
        job.done[rank] = 1
    assert [f.ranks for f in errors(Recorder(job, lookahead=1).write(tmp_path))] == [(4,)]


@pytest.mark.parametrize("trailer_is_p2p", [True, False])
def test_the_first_batch_is_not_part_of_the_first_collective(trailer_is_p2p):
    """Both of their counters then stand at 1."""
    rows = [("barrier", False, 0), ("send 0->1", True, 1), ("coalesced", trailer_is_p2p, 1)]
    entries = [
        {"record_id": at, "pg_id": 0, "collective_seq_id": 1, "p2p_seq_id": p2p_seq}
        | {"profiling_name": f"nccl:{name}", "is_p2p": is_p2p, "state": "scheduled"}
        for at, (name, is_p2p, p2p_seq) in enumerate(rows)
    ]

    resolved = resolve_batches(entries, {}, active_only=False)

    assert [entry["profiling_name"] for entry in resolved] == ["nccl:barrier", "nccl:send 0->1"]
