"""Which supervisors, ranks and folders belong together."""

import os
import time

import pytest
from msgspec.structs import replace

from commsan.model.recording import NodeState, RankSummary
from commsan.readers.inputs.sources import open_sources
from commsan.readers.recording.reader import RecordingReader
from commsan.supervisor.job.rendezvous_watch import planned_address
from commsan.supervisor.nodes.joining import Membership, join
from commsan.supervisor.ranks.generations import Generations

FIRST = Membership(address="10.0.0.1:29500", host="a")
SECOND = replace(FIRST, host="b")


def summary(rank, **fields):
    return RankSummary(**{"recording": "r", "rank": rank, "size": 4, "address": "a:1", **fields})


def enter(out, me, node, rank, age_s=5.0, elastic=0, **fields):
    ranks = (summary(rank, max_restarts=elastic),)
    folder = join(out, me, node, ranks, age_s)
    folder.publish(
        NodeState(**{"node": node, "run": me.run, "started_ns": 0, **fields}, ranks=ranks)
    )
    return folder.path.name


def age(out, seconds, pattern="*"):
    for path in out.rglob(pattern):
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize(
    ("one", "other", "together"),
    [
        (FIRST, SECOND, True),
        (replace(FIRST, address="localhost:29500"), SECOND, True),
        (FIRST, replace(SECOND, address="10.0.0.9:29500"), False),
        (*(replace(each, address="127.0.0.1:29500") for each in (FIRST, SECOND)), False),
        (replace(FIRST, is_alone=True, name="n"), replace(SECOND, name="n"), False),
        (replace(FIRST, name="n"), Membership(name="n", address="elsewhere:1"), True),
        # One srun for each node, two runs in one allocation, and a node that had no ranks.
        (replace(FIRST, job="j", step="0"), replace(SECOND, job="j", step="1"), True),
        (replace(FIRST, job="j", step="0"), Membership(job="j", step="1", address="a:2"), False),
        (replace(FIRST, job="j", step="0"), Membership(job="j", step="0"), True),
        (replace(FIRST, planned_address="a:9"), Membership(planned_address="a:9"), True),
    ],
)
def test_who_shares_a_folder(tmp_path, one, other, together):
    assert (enter(tmp_path, one, "a", 0) == enter(tmp_path, other, "b", 1)) == together


def test_two_jobs_on_the_default_port_find_their_own_folders(tmp_path):
    theirs = Membership(address="10.0.0.7:29500")
    order = [(FIRST, 0), (theirs, 0), (SECOND, 1), (theirs, 1)]
    names = [enter(tmp_path, me, f"node{n}", rank) for n, (me, rank) in enumerate(order)]
    assert names == ["run-29500", "run-29500-2"] * 2


@pytest.mark.parametrize(
    ("finished", "silent_s", "rank", "joins"),
    [(True, 20, 1, False), (False, 3600, 1, False), (False, 0, 0, False), (False, 0, 1, True)],
)
def test_an_older_folder_takes_only_a_late_node_of_a_living_run(
    tmp_path, finished, silent_s, rank, joins
):
    first = enter(tmp_path, FIRST, "a", 0, is_finished=finished)
    age(tmp_path, 4000)
    age(tmp_path, silent_s, "state")
    assert (enter(tmp_path, SECOND, "b", rank) == first) == joins


def test_an_elastic_run_takes_in_a_node_that_replaces_another(tmp_path):
    first = enter(tmp_path, FIRST, "a", 0, elastic=3)
    enter(tmp_path, SECOND, "b", 1, elastic=3)
    age(tmp_path, 4000, "started")
    assert enter(tmp_path, SECOND, "c", 1, elastic=3) == first


@pytest.mark.parametrize(
    ("command", "address"),
    [
        ("torchrun --nproc-per-node 8 train.py --nnodes 2", ""),
        ("torchrun --nnodes 2 --master_addr=a train.py --master-port 1", "a:29500"),
        (
            "python -m torch.distributed.run --nnodes=1:4 --rdzv-backend c10d --rdzv-endpoint a",
            "a:29400",
        ),
        ("bash launch.sh", "m:7"),
    ],
)
def test_planned_address(command, address):
    assert planned_address(command.split(), {"MASTER_ADDR": "m", "MASTER_PORT": "7"}) == address


def test_a_node_that_did_not_fail_counts_the_restart_too():
    recording = {1}
    attempts = Generations(recording.__contains__)

    def generation(pid, rank, **fields):
        return attempts.generation_of(summary(rank, pid=pid, max_restarts=3, **fields))

    assert [generation(1, 2), generation(2, 3), generation(1, 2, nth=1)] == [0, 0, 0]
    assert generation(3, 0, address="helper:5") == 0
    recording.clear()
    assert [generation(4, 3, address="a:2"), generation(5, 2, address="a:2")] == [1, 1]
    assert generation(6, 2, restart=1) == 2


def newest_nodes(*paths):
    reader = RecordingReader()
    for source in open_sources(list(map(str, paths)), []):
        reader.read(source)
    return sorted(state.node for state in reader.finish([]).nodes)


def test_separate_folders_are_merged_by_their_newest_runs(tmp_path):
    hour = 3600 * 10**9
    for run in range(2):
        enter(tmp_path / "a", FIRST, f"a{run}", 0, started_ns=run * hour)
        enter(tmp_path / "b", SECOND, f"b{run}", 1, started_ns=(run + 5) * hour)
        age(tmp_path, 100)
    enter(tmp_path / "c", SECOND, "absent-from-the-second", 2, started_ns=0)
    assert newest_nodes(tmp_path) == ["a1", "b1"]
    for node in "ab":
        (tmp_path / node / "run-29500").rename(tmp_path / "c" / f"copy-of-{node}")
    assert newest_nodes(*tmp_path.glob("c/copy-*")) == ["a0", "b0"]
