"""One supervisor on each of two hosts, in network namespaces."""

import json
import signal
import subprocess
import sys

import pytest
from jobs import COMMSAN, ROOT, framework_python
from msgspec.structs import replace
from netns import Cluster
from supervised import PROGRAM, commsan_with, errors_of, eventually, forked, python, verdict

import commsan
from commsan.model.recording import Ending, NodeState
from commsan.readers.recording import stored

pytestmark = pytest.mark.netns

WIDE_CYCLE = [("deadlock.cycle", "error", "proven", (0, 1, 2, 3))]
WRONG_CLOCK = """
import time
time.time_ns = lambda right=time.time_ns: right() + {} * 10**9
time.time = lambda: time.time_ns() / 1e9
"""
SLOW_FOLDER = """
import sys, time
def dawdle(event, arguments):
    if event in ("open", "os.listdir") and "/out/" in str(arguments[0]):
        time.sleep(0.4)
sys.addaudithook(dawdle)
"""


@pytest.fixture
def cluster():
    with Cluster(2) as made:
        yield made


def start(stage, cluster, scenario, *flags, apart=False, second=COMMSAN, ranks=2, **options):
    """`second` is how the second host starts commsan."""
    return [
        stage.start(
            forked(scenario, 2 * ranks, range(n * ranks, (n + 1) * ranks)),
            *flags,
            host=host,
            out=f"out{n}" if apart else "out",
            commsan=second if n else COMMSAN,
            **options,
        )
        for n, host in enumerate(cluster.hosts)
    ]


def skewed(stage, seconds):
    """Return a commsan whose processes all have both their clocks wrong."""
    boot_earlier = ["unshare", "--time", "--fork", "--monotonic=86400"]
    if subprocess.run([*boot_earlier, "true"], capture_output=True).returncode:
        pytest.skip("needs time namespaces")
    (stage.folder / "clock").mkdir()
    (stage.folder / "clock" / "sitecustomize.py").write_text(WRONG_CLOCK.format(seconds))
    return [*boot_earlier, "env", f"PYTHONPATH={stage.folder / 'clock'}", *COMMSAN]


def all_seen(running, ranks=4):
    eventually(lambda: running.live_report()["scope"].startswith(f"{ranks} ranks"))


def proven(report):
    return [row for row in verdict(report) if row[2] == "proven"]


@pytest.mark.parametrize(
    "trouble",
    ["none", *(pytest.param(each, marks=pytest.mark.frameworks) for each in ("slow", "skew"))],
)
def test_a_shared_folder_gives_one_live_verdict_and_stops_every_node(stage, cluster, trouble):
    second = commsan_with(SLOW_FOLDER) if trouble == "slow" else COMMSAN
    nodes = start(
        stage, cluster, "wide_cycle", second=skewed(stage, -10_000) if trouble == "skew" else second
    )
    outcomes = [node.finish() for node in nodes]
    assert [outcome.status for outcome in outcomes] == [1, 1]
    assert (verdict(outcomes[0].report), outcomes[0].report["gaps"]) == (WIDE_CYCLE, [])
    assert all("error[deadlock.cycle]" in outcome.stderr for outcome in outcomes)
    assert len(list(nodes[0].out.glob("run-*"))) == 1
    assert verdict(commsan.diagnose(nodes[0].out)) == WIDE_CYCLE
    eventually(lambda: not any(node.survivors() for node in nodes))


def test_separate_folders_give_the_same_verdict_afterwards(stage, cluster):
    nodes = start(stage, cluster, "wide_cycle", "--stall-after", "2", apart=True)
    eventually(lambda: all("recv" in node.stderr for node in nodes))
    assert not any(proven(node.live_report()) for node in nodes)
    for node in nodes:
        node.signal_all(signal.SIGSTOP)
    for node in nodes:
        node.signal_all(signal.SIGTERM)
        node.signal_all(signal.SIGCONT)
    outs = [node.finish().out for node in nodes]
    found = errors_of(commsan.diagnose(outs))
    assert [(cause, ranks) for cause, _, _, ranks in found] == [("deadlock.cycle", (0, 1, 2, 3))]

    # A supervisor may or may not outlive its ranks. Those that end in a cycle were no idle workers.
    for path in (path for out in outs for path in out.glob(f"*/*/{stored.STATE_FILE}")):
        state = stored.decode(path.read_bytes(), NodeState)
        ending = Ending(how="vanished", time_ns=0, in_teardown=True)
        ended = tuple(replace(summary, ending=ending) for summary in state.ranks)
        path.write_bytes(stored.encode(replace(state, ranks=ended)))
    assert errors_of(commsan.diagnose(outs)) == found


def test_a_killed_node_is_no_deadlock(stage, cluster):
    first, second = start(stage, cluster, "looping", ranks=1)
    stage.reached("ready0", "ready1")
    all_seen(first, 2)
    second.signal_all(signal.SIGSTOP)
    second.signal_all()
    outcome = first.finish()
    assert (outcome.status, proven(outcome.report)) == (7, [])
    assert verdict(outcome.report) == [("peer.lost", "error", "possible", (1,))]
    assert outcome.errors[0]["hosts"] == ["node1"] and "missing-rank" not in outcome.stderr
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


@pytest.mark.frameworks
def test_a_killed_supervisor_is_replaced_and_its_last_news_proves_nothing(stage, cluster):
    """Its rank is last seen in a barrier that it then leaves, unseen."""
    first, second = start(stage, cluster, "late", "--stall-after", "1", ranks=1)
    eventually(lambda: "barrier" in first.stderr)
    first.process.kill()
    stage.open("go")
    eventually(lambda: list(second.out.glob("*/node1-*.verdict")))
    stage.open("end")
    outcome = second.finish()
    assert (outcome.status, outcome.errors) == (0, [])
    assert [gap["ranks"] for gap in outcome.report["gaps"]] == [[0]]
    eventually(lambda: first.stdout == "rank 0 done\n")


@pytest.mark.frameworks
def test_a_partition_that_heals_is_only_a_stall(stage, cluster):
    first, second = start(stage, cluster, "looping", "--stall-after", "3", ranks=1)
    stage.reached("ready0", "ready1")
    all_seen(first, 2)
    cluster.partition(cluster.hosts[0])
    eventually(lambda: "all_reduce" in first.stderr)
    assert not proven(first.live_report())
    cluster.unblock(*cluster.hosts)
    stage.open("go")
    assert [node.finish().status for node in (first, second)] == [0, 0]


@pytest.mark.frameworks
def test_the_last_node_to_end_writes_the_report(stage, cluster):
    linger = ["sh", "-c", '"$@" && until [ -e go ]; do sleep .1; done', "sh"]
    first = stage.start(forked("healthy", 2, [0]), host=cluster.hosts[0])
    second = stage.start([*linger, *forked("healthy", 2, [1])], host=cluster.hosts[1])
    outcome = first.finish()
    assert outcome.status == 0 and "the last node to end writes the report" in outcome.stderr
    stage.open("go")
    outcome = second.finish()
    assert (outcome.status, outcome.report["gaps"]) == (0, [])
    assert "no error found (examined 2 ranks" in outcome.stderr


def test_each_node_returns_the_whole_report_to_python(stage, cluster):
    code = "import commsan, sys; print(commsan.render_report(commsan.run(sys.argv[1:]), 'json'))"
    stage.open("go")
    nodes = [
        stage.start_bare([*python(code), *forked("wrong_dtype", 2, [rank])], host=host)
        for rank, host in enumerate(cluster.hosts)
    ]
    for node in nodes:
        report = json.loads(node.finish().stdout.partition("done")[2])
        assert verdict(report) == [("collective.dtype-mismatch", "error", "proven", (0, 1))]
        assert (report["job_status"], report["groups"][0]["ranks"]) == (0, [0, 1])


@pytest.mark.frameworks
def test_a_straggler_is_named_although_its_clock_is_behind(stage, cluster):
    nodes = start(stage, cluster, "straggling", ranks=1, second=skewed(stage, -90))
    outcomes = [node.finish() for node in nodes]
    assert verdict(outcomes[0].report) == [("process.slow", "warning", "likely", (1,))]


@pytest.mark.frameworks
@pytest.mark.parametrize("first_try", ["raising", "cycle"])
def test_an_elastic_restart_across_nodes(stage, cluster, first_try):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=test"]
    nodes = [
        stage.start([*launcher, PROGRAM, "fails_once"], host=host, env={"FIRST_TRY": first_try})
        for host in cluster.hosts
    ]
    outcomes = [node.finish() for node in nodes]
    assert [(each.status, each.stdout.count("done")) for each in outcomes] == [(0, 1)] * 2
    assert [row[1] for row in verdict(outcomes[0].report)] == ["warning"]
    assert outcomes[0].report["gaps"] == []


@pytest.mark.frameworks
def test_the_torchtitan_pipeline_of_the_manual(stage, cluster):
    launcher = [framework_python("torchtitan"), "-m", "torch.distributed.run", "--nnodes=2"]
    job = [next(ROOT.glob("tests/**/titan_llama.py")), "--parallelism.pipeline_parallel_degree=2"]
    nodes = [
        stage.start([*launcher, f"--node-rank={n}", "--master-addr=node0", *job], host=host)
        for n, host in enumerate(cluster.hosts)
    ]
    outcomes = [node.finish() for node in nodes]
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert "step 3 loss 8.07" in outcomes[1].stdout
    assert (verdict(outcomes[0].report), outcomes[0].report["gaps"]) == ([], [])
