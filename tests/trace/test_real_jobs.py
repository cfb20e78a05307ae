"""Traces of real jobs, and of their recordings as other hosts or attempts would have left them."""

import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import real_nccl
from fault_suite import launch
from jobs import marked_lines, sanitize
from msgspec.structs import replace
from ports import free_port
from traces import Opened, names

import commsan
from commsan.analysis.trace import choice
from commsan.model.finding import Finding
from commsan.model.recording import LeaderMessage, NodeState, RecordedException
from commsan.readers.recording import stored
from commsan.recorder import format

PROGRAMS = Path(__file__).with_name("programs.py")
STEPS = [f"step {number}" for number in range(1, 7)]


def recorded(folder, command, status, *flags, env=None):
    job = sanitize(command, folder, *flags, env=env)
    assert job.status == status, job.stderr
    return job.out


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    parts = ("ddp_pipeline", "overlap", "unseen", "from_anyone", "in_a_thread", "time_out")
    return recorded(tmp_path_factory.mktemp("healthy"), launch(3, PROGRAMS, *parts), 0)


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("hung"), launch(3, PROGRAMS, "ddp_hang"), 1)


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("long"), launch(1, PROGRAMS, "long_run"), 0)


@pytest.fixture
def traced(tmp_path):
    def traced(paths, **options):
        report = commsan.trace(paths, tmp_path / "trace.json", **options)
        gaps = {gap.summary: gap.ranks for gap in report.gaps}
        return Opened((tmp_path / "trace.json").read_bytes()), gaps

    return traced


def at(mark):
    (line,) = marked_lines(PROGRAMS, mark)
    return f"{PROGRAMS}:{line}"


def unfinished(trace):
    return [each for each in trace.of("call") if each["name"].endswith("(unfinished)")]


def as_node(out, folder, ranks, ahead_s=0, is_finished=True, **changes):
    """Copy some ranks' records as a node of their own, whose clock is ahead."""
    (path,) = out.rglob(stored.STATE_FILE)
    state, ahead = stored.decode(path.read_bytes(), NodeState), ahead_s * 10**9
    own = folder / path.parents[1].name / f"{folder.name}{stored.NODE_SUFFIX}"
    own.mkdir(parents=True)
    summaries = []
    for summary in (each for each in state.ranks if each.rank in ranks):
        ending = summary.ending and replace(summary.ending, time_ns=summary.ending.time_ns + ahead)
        summaries.append(replace(summary, **{"host": folder.name, "ending": ending, **changes}))
        for segment in path.parent.glob(f"{summary.recording}.*.segment"):
            data = bytearray(segment.read_bytes())
            for offset in range(stored.HEADER.size, len(data), format.SLOT.size):
                kind, *fields, time, stamp = format.SLOT.unpack_from(data, offset)
                if not format.TEXT_START <= kind <= format.TEXT_END:
                    format.SLOT.pack_into(data, offset, kind, *fields, time + ahead, stamp)
            (own / segment.name).write_bytes(data)
    node = replace(state, node=folder.name, ranks=tuple(summaries), is_finished=is_finished)
    (own / stored.STATE_FILE).write_bytes(stored.encode(node))
    return folder


def test_each_rank_has_its_steps_with_their_calls_and_waits(healthy, traced):
    trace, gaps = traced(healthy)

    assert (list(trace.names), trace.order, gaps) == ([0, 1, 2], [0, 1, 2], {})
    for rank in range(3):
        assert trace.names[rank].startswith(f"rank {rank} on ")
        assert names(trace.of("step", rank)) == STEPS
        assert names(trace.of("mark", rank))[-1] == "exited"
        (step,) = trace.of("step", rank, step=4)
        calls = trace.of("call", rank, source=at("backward"))
        buckets = [each for each in calls if step["ts"] <= each["ts"] < step["end"]]
        assert len({each["row"] for each in buckets}) == len(buckets) == 4
        assert (
            buckets[0]["args"].items()
            >= {
                "kind": "all_reduce",
                "group": "default_pg",
                "payload": "float32[4160]",
                "subject": "gradients of 3.weight to 3.bias",
            }.items()
        )
        waits = trace.of("wait", rank, source=at("backward"))
        (wait,) = (each for each in waits if each["end"] == buckets[0]["end"])
        assert wait["name"] == "wait for 4 calls"
        assert buckets[-1]["ts"] == wait["ts"] < wait["end"] <= step["end"]


def test_every_message_has_an_arrow_from_its_send_to_its_receive(healthy, traced):
    trace, _ = traced(healthy)

    assert Counter((a["pid"], b["pid"], b["args"]["source"]) for a, b in trace.arrows) == {
        (0, 1, at("receives")): 6,
        (1, 2, at("receives")): 6,
        (1, 0, at("from anyone")): 1,
        (2, 0, at("from anyone")): 1,
    }
    assert all(a["args"]["seq"] == b["args"]["seq"] for a, b in trace.arrows)


def test_calls_whose_wait_is_unseen_or_failed_do_not_look_hung(healthy, traced):
    trace, _ = traced(healthy)

    assert unfinished(trace) == []
    futures = trace.of("call", source=at("future"))
    assert [(e["dur"], "no wait" in e["args"]["state"]) for e in futures] == [(1, True)] * 3
    (failed,) = trace.of("call", source=at("times out"))
    assert failed["name"] == "recv from rank 1 (failed)"
    assert failed["end"] <= trace.of("call", 0, kind="barrier")[1]["ts"]


def test_overlapping_calls_and_other_threads_have_their_own_rows(healthy, traced):
    trace, _ = traced(healthy, ranks=0)

    rows = [each["row"] for each in trace.of("call", source=at("overlaps"))]
    assert rows == ["calls", "calls (2)", "calls (3)"]
    assert [e["row"] for e in trace.of("call", payload="float32[11]")] == ["other threads' calls"]


def test_a_range_keeps_only_its_steps_and_ranks(healthy, traced):
    trace, gaps = traced(healthy, steps="3,5", ranks=range(1, 3))

    assert (list(trace.names), gaps) == ([1, 2], {})
    assert names(trace.of("step", 1)) == ["step 3", "step 5"]
    assert [each["args"]["seq"] for each in trace.of("call", 1, kind="recv")] == [3, 5]
    assert [(a["pid"], b["pid"]) for a, b in trace.arrows] == [(1, 2)] * 2


def test_a_hang_lasts_to_the_end_of_the_recording(hung, traced):
    trace, _ = traced(hung)

    assert Counter((each["pid"], each["args"]["source"]) for each in unfinished(trace)) == {
        (0, at("backward")): 4,
        (1, at("never sent")): 1,
        (2, at("backward")): 4,
    }
    for each in unfinished(trace):
        last = trace.of("mark", each["pid"])[-1]
        assert (last["name"], last["ts"]) == ("stopped by commsan", each["end"])
        assert each["args"]["state"] == "never finished"
        assert trace.of("wait", each["pid"])[-1]["end"] == each["end"]
    assert names(trace.of("step", 0)) == [*STEPS[:2], "step 3 (unfinished)"]
    assert len(unfinished(traced(hung, steps=3)[0])) == 9
    assert unfinished(traced(hung, steps="1-2")[0]) == []


def test_a_live_rank_has_only_not_finished_yet(hung, traced, tmp_path):
    live = as_node(hung, tmp_path / "a", range(3), is_finished=False, stopped_for=None, ending=None)

    trace, gaps = traced(live)

    assert {e["args"]["state"] for e in unfinished(trace)} == {"not finished when last seen"}
    assert gaps == {"had not ended when the recording was read": (0, 1, 2)}


def test_on_nccl_the_times_are_the_hosts_and_a_queued_call_can_hang(traced, tmp_path):
    command, env = launch(2, PROGRAMS, "queue_and_hang"), {"NCCL_STAND_IN": "nccl"}

    trace, gaps = traced(recorded(tmp_path, command, 1, "--on-hang", "stop", env=env))

    assert [ranks for text, ranks in gaps.items() if "times are the host's" in text] == [(0, 1)]
    assert "times are the host's" in trace.about["gaps"][0]
    assert all(each["row"].startswith("calls on the host") for each in trace.of("call"))
    assert sorted((each["pid"], each["args"]["kind"]) for each in unfinished(trace)) == [
        (0, "all_reduce"),
        (1, "recv"),
    ]
    assert [b["args"]["source"] for _, b in trace.arrows] == [at("queued")] * 3
    assert [b["row"] for _, b in trace.arrows[1:]] == ["messages sent later"] * 2
    assert trace.of("stack", source=at("reads"))


@pytest.mark.frameworks
def test_direct_calls_join_torchs_under_global_ranks(traced, tmp_path):
    env = real_nccl.environment("nccl") | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    command = real_nccl.ranks(2, sys.executable, PROGRAMS, "direct")

    trace, _ = traced(recorded(tmp_path, list(map(str, command)), 0, env=env))

    assert unfinished(trace) == []
    for rank, name in enumerate(["send to rank 1", "recv from rank 0"]):
        direct = trace.of("call", rank, backend="libnccl")
        assert names(direct) == ["all_reduce", name]
        assert direct[-1]["end"] <= trace.of("call", rank, kind="barrier")[-1]["ts"]
    assert [(a["pid"], b["pid"]) for a, b in trace.arrows] == [(0, 1)]


def test_hosts_are_put_on_one_clock(healthy, traced, tmp_path):
    folders = [as_node(healthy, tmp_path / f"n{r}", [r], s) for r, s in enumerate([0, 3600, 86400])]
    true, _ = traced(healthy)

    trace, gaps = traced(folders)

    assert (list(trace.names.values()), gaps) == ([f"rank {r} on n{r}" for r in range(3)], {})
    # Ranks leave one call at most its length apart, and such errors add up between hosts.
    error = 4 * max(each["dur"] for each in true.of("call"))
    for rank in range(3):
        assert abs(trace.of("step", rank)[0]["ts"] - true.of("step", rank)[0]["ts"]) <= error


def test_a_host_that_nothing_ties_is_a_gap(healthy, long_run, traced, tmp_path):
    folders = [as_node(healthy, tmp_path / "n0", range(3)), tmp_path / "n1"]
    as_node(long_run, folders[1], [0], nth=1)
    (path,), (first,) = folders[1].rglob("state"), folders[0].rglob("state")
    run = stored.decode(first.read_bytes(), NodeState).run
    path.write_bytes(stored.encode(replace(stored.decode(path.read_bytes(), NodeState), run=run)))
    path.parent.rename(first.parent.with_name(path.parent.name))

    trace, gaps = traced(folders[0], steps=2)

    assert trace.names[3] == "rank 0 on n1 (world 2, clock not aligned)"
    assert [ranks for text, ranks in gaps.items() if "ran on n1, whose clock" in text] == [(0,)]


def test_ranks_without_records_are_named(healthy, traced, tmp_path):
    trace, gaps = traced(as_node(healthy, tmp_path / "n0", [0, 2]))

    assert (list(trace.names), gaps) == ([0, 2], {"left no recording": (1,)})


def test_attempts_follow_each_other_and_keep_their_messages_apart(healthy, traced, tmp_path):
    first = as_node(healthy, tmp_path / "n0", range(3))
    second = as_node(healthy, tmp_path / "n1", range(3), 600, host="n0", generation=1, restart=1)

    trace, gaps = traced([first, second], ranks="0-1")

    assert trace.names == {
        3 * attempt + rank: f"rank {rank} on n0 (attempt {attempt})"
        for attempt in range(2)
        for rank in range(2)
    }
    assert {(a["pid"], b["pid"]) for a, b in trace.arrows} == {(0, 1), (1, 0), (3, 4), (4, 3)}
    assert trace.of("step", 3)[0]["ts"] - trace.of("step", 0)[0]["ts"] == 600 * 10**6
    assert gaps == {}


def test_of_many_ranks_those_that_findings_name_are_drawn(healthy, traced, tmp_path, monkeypatch):
    folder = as_node(healthy, tmp_path / "n0", range(3))
    slow = Finding(cause="process.slow", severity="warning", certainty="likely", summary="")
    message = LeaderMessage(lowest_rank=0, beat=1, findings=(replace(slow, ranks=(2,)),))
    (next(folder.iterdir()) / "n0.verdict").write_bytes(stored.encode(message))
    monkeypatch.setattr(choice, "MOST_RANKS", 2)

    trace, gaps = traced(folder)

    assert (list(trace.names), gaps) == ([0, 2], {"only 2 of 3 ranks are drawn": ()})


def test_of_many_calls_the_last_are_drawn_with_the_hang(hung, traced, monkeypatch):
    monkeypatch.setattr(choice, "MOST_CALLS", 0)
    monkeypatch.setattr(choice, "_LEAST_CALLS", 6)

    trace, gaps = traced(hung)

    assert all(len(trace.of("call", rank)) <= 6 for rank in range(3))
    assert len(unfinished(trace)) == 9
    assert [ranks for text, ranks in gaps.items() if "too many calls" in text] == [(0, 1, 2)]


def test_steps_are_found_in_whichever_segments_hold_them(long_run, traced):
    segments = sorted(long_run.rglob("*.segment"))
    step = stored.opening_step(segments[2])

    trace, gaps = traced(long_run, steps=range(step - 1, step + 2))

    assert (names(trace.of("step")), gaps) == ([f"step {step + n}" for n in (-1, 0, 1)], {})
    first = 100 * (step - 2) + 1
    assert [each["args"]["seq"] for each in trace.of("call")] == list(range(first, first + 300))


def test_steps_that_the_archive_has_dropped_are_named(long_run, traced, tmp_path):
    segments = sorted(shutil.copytree(long_run, tmp_path / "copy").rglob("*.segment"))
    first, last = (stored.opening_step(each) for each in segments[1:3])
    segments[1].unlink()

    trace, gaps = traced(tmp_path / "copy", steps=range(first - 2, last + 3))

    drawn = {each["args"]["step"] for each in trace.of("step")}
    missing = sorted(set(range(first - 2, last + 3)) - drawn)
    assert len(missing) >= last - first - 2
    assert gaps == {f"no longer had records of steps {missing[0]}-{missing[-1]}": (0,)}
    with pytest.raises(commsan.InputError, match=r"has steps 1-\d+, \d+-1000\. A long run keeps"):
        traced(tmp_path / "copy", steps=first + 10)


def test_secrets_are_masked_and_names_can_be_redacted(healthy, traced, tmp_path):
    token = "hf_" + "a1B2c3D4e5" * 4
    message = f"/home/maria/data on gpu-17: {token}"
    failure = RecordedException(type="OSError", message=message, frames=(), from_peers=False)
    folder = as_node(healthy, tmp_path / "gpu-17", range(3), failure=failure)

    def error_of(trace):
        return trace.of("mark", 0)[-1]["args"]["error"]

    assert error_of(traced(folder)[0]).startswith("/home/maria/data on gpu-17: ")
    assert token not in (tmp_path / "trace.json").read_text()
    redacted, _ = traced(folder, redact=True)
    assert redacted.names[0] == "rank 0 on host-1"
    assert not [n for n in (token, "maria", "gpu-17") if n in (tmp_path / "trace.json").read_text()]


def test_a_trace_beside_its_recording_changes_no_verdict(hung, tmp_path):
    out = shutil.copytree(hung, tmp_path / "out")
    before = commsan.diagnose(out)

    commsan.trace(out, out / "trace.json")

    assert commsan.diagnose(out) == before
