"""Nodes that enter an elastic job after its first attempt."""

import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from netns import Cluster
from supervised import PROGRAM, eventually, forked, verdict

from commsan.analysis.recordings.worlds import recorded_worlds
from commsan.model.recording import NodeState, RankSummary
from commsan.readers.recording import stored


def beats(out):
    paths = out.rglob(stored.STATE_FILE)
    return sum(stored.decode(path.read_bytes(), NodeState).beat for path in paths)


@given(st.lists(st.sets(st.integers(1, 4)), min_size=1, max_size=6), st.randoms())
def test_attempts_are_whole_whichever_nodes_took_part(guests, random):
    ranks, expected = {}, []
    for attempt, others in enumerate(guests):
        nodes = random.sample([0, *others], len(others) + 1)
        expected.append((attempt, dict(enumerate(map(str, nodes)))))
        for rank, node in enumerate(nodes):
            own = ranks.setdefault(node, [])
            place = {"rank": rank, "size": len(nodes), "address": f"a:{attempt}"}
            own.append(RankSummary(recording="r", generation=len(own), **place))
    states = [
        NodeState(node=str(node), run="r", started_ns=random.randrange(9), ranks=tuple(own))
        for node, own in ranks.items()
    ]

    found = [
        (c.attempt, {r: node.node for r, node in c.nodes.items()}) for c in recorded_worlds(states)
    ]

    assert found == expected


def test_a_replacement_does_not_obey_the_order_that_stopped_its_predecessor(stage):
    env = {"TORCHELASTIC_MAX_RESTARTS": "1"}
    first, second = (shlex.join(forked(each, 2, [0])) for each in ("cycle", "looping"))
    staying = stage.start(["sh", "-c", f"{first}; TORCHELASTIC_RESTART_COUNT=1 {second}"], env=env)
    assert stage.start(forked("cycle", 2, [1]), env=env).finish().status != 0

    replacement = stage.start(forked("looping", 2, [1]), env=env)
    stage.reached("ready0", "ready1")
    later = beats(staying.out) + 20
    eventually(lambda: beats(staying.out) > later)
    stage.open("go")

    assert [each.finish().status for each in (replacement, staying)] == [0, 0]
    assert "stopping" not in replacement.stderr
    assert verdict(staying.finish().report) == [("deadlock.cycle", "warning", "proven", (0, 1))]


@pytest.mark.frameworks
@pytest.mark.netns
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("restarts", ["--max-restarts=0", "--max-restarts=1"])
def test_torchrun_takes_in_another_node(stage, first, restarts):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", restarts]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=node{first}:29400", "--rdzv-id=test"]
    command = [*launcher, "--rdzv-conf=last_call_timeout=1", PROGRAM, "looping"]
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with Cluster(2) as cluster:
        nodes = [stage.start(command, host=cluster.hosts[first], env=env)]
        stage.reached("ready0")
        nodes.append(stage.start(command, host=cluster.hosts[1 - first], env=env))
        stage.reached("ready1")
        stage.open("go")
        outcomes = [node.finish() for node in nodes]

    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert len(list((stage.folder / "out").glob("run-*"))) == 1
    assert not any("error[" in outcome.stderr for outcome in outcomes)
    report = outcomes[0].report
    assert (verdict(report), report["gaps"]) == ([], [])
    assert report["scope"].startswith("2 ranks")
