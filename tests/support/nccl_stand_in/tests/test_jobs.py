"""Real torch programs on the stand-in, without commsan."""

import json
import pickle
import tarfile
import uuid
from pathlib import Path

import psutil
import pytest
from fault_suite import GENERATIONS, launch
from jobs import ROOT, execute
from supervised import eventually

PROGRAMS = Path(__file__).with_name("programs.py")
# In this order, since some rely on the connections that earlier ones made.
LAZY = (
    *("like_the_real_dump", "identity", "running_ahead", "reads", "early_read", "messages"),
    *("other_threads", "graph", "first_batch"),
)


def run(generation, folder, *names, **env):
    job = execute(launch(3, PROGRAMS, *names), folder, {"NCCL_STAND_IN": generation, **env}, 120)
    return job, lambda name, rank: json.loads((folder / f"{name}.{rank}.json").read_text())


@pytest.fixture(scope="module", params=GENERATIONS)
def generation(request):
    return request.param


@pytest.fixture(scope="module")
def seen(generation, tmp_path_factory):
    job, results = run(generation, tmp_path_factory.mktemp(generation), *LAZY)
    assert job.status == 0, job.stderr
    return results


def test_entries_are_those_of_real_nccl_or_of_the_hook(seen, generation):
    result = seen("like_the_real_dump", 1)
    ours = result["dump"]
    with tarfile.open(ROOT / "tests" / "run" / "gpu" / "h200.tar.gz") as archive:
        real = json.load(archive.extractfile("healthy/json/json_rank_1.json"))

    assert result["handles"] == 1
    assert (ours.keys(), ours["pg_config"]) == (real.keys(), real["pg_config"])
    assert ours["entries"][0].keys() == real["entries"][0].keys()
    if generation == "nccl":
        varying = ("time", "thread", "retired")
        steady = [key for key in real["entries"][0] if not key.startswith(varying)]
        rows = [[[entry[key] for key in steady] for entry in d["entries"]] for d in (ours, real)]
        assert rows[0] == rows[1][:17]
    else:
        assert [(e["op_id"], e["profiling_name"]) for e in ours["entries"][:4]] == [
            (0, "nccl2:all_reduce"),
            (1, "nccl2:recv 1<-0"),
            (2, "nccl2:send 1->2"),
            (3, "nccl2:broadcast"),
        ]


def test_it_looks_like_nccl_beside_a_real_gloo_and_adds_no_thread(seen, generation):
    assert seen("identity", 0) == {
        "names": ["nccl", generation, "gloo"],
        "uid": 0 if generation == "nccl" else None,
        "timeout": 100,
        "threads": 1,
    }


def test_the_host_runs_ahead_until_it_reads_a_result(seen, generation):
    assert seen("running_ahead", 0) == {
        "has_handle": generation == "nccl2",
        "is_work": True,
        "was_completed": False,
        "value": 9,
        "is_completed": True,
    }


def test_every_way_of_reading_waits(seen):
    assert [seen("reads", rank) for rank in range(3)] == [[[3, 3]] * 3 + [[9, 9]]] * 3


def test_a_dropped_call_still_runs_and_an_early_read_is_stale(seen):
    assert seen("early_read", 0) == [1, 3]


def test_messages_match_by_order_and_need_a_source(seen):
    result = seen("messages", 1)

    assert (result["values"], result["objects"]) == ([1, 2], ["", "x", "xx"])
    assert "does not support recvAnysource" in result["any"]


def test_a_blocked_thread_holds_up_no_other(seen, generation):
    assert seen("other_threads", 0) == {"active": f"{generation}:recv 0<-1", "value": 2}


def test_a_replay_meets_an_eager_call_and_leaves_no_entry(seen):
    assert [seen("graph", rank) for rank in (0, 1)] == [[True, False, 1, 9, n] for n in (2, 0)]


def test_a_first_batch_needs_every_member_only_where_the_group_is_lazy(seen, generation):
    assert seen("first_batch", 0) == (generation == "nccl")


def test_split_groups_and_a_blocking_wait_that_times_out(generation, tmp_path):
    job, seen = run(generation, tmp_path, "splitting", "timing_out", TORCH_NCCL_BLOCKING_WAIT="1")

    assert job.status == 0, job.stderr
    assert [seen("splitting", rank) for rank in range(3)] == [[False, 10], [True, 10], [False, 10]]
    first, afterwards = seen("timing_out", 0)
    assert "Watchdog caught collective operation timeout" in first
    assert "communicator was aborted" in afterwards


def test_the_watchdog_dumps_and_ends_the_rank_and_no_process_is_left(generation, tmp_path):
    name, prefix = uuid.uuid4().hex, str(tmp_path / "dump_")
    job, _ = run(
        generation, tmp_path, "timing_out", TORCH_FR_DUMP_TEMP_FILE=prefix, NCCL_STAND_IN_JOB=name
    )

    fragment = {
        "nccl": "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE",
        "nccl2": "Aborting process on rank 0 due to timeout",
    }
    assert job.status != 0
    assert fragment[generation] in job.stderr
    last = pickle.loads((tmp_path / "dump_0").read_bytes())["entries"][-1]
    assert last["state"] == "scheduled"
    assert [frame["name"] for frame in last["frames"][:3]] == [
        "all_reduce",
        "wrapper",
        "timing_out",
    ]
    eventually(lambda: not any(name in str(p.info) for p in psutil.process_iter(["environ"])))
