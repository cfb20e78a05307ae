"""The logs of several nodes are one story, in separate files or joined end to end."""

import pytest
from logged import LOST, OOM, STEPS, agent_failure, prefixed, report, table, timeout, traceback

from commsan.analysis.verdict.action import with_action

START = "Reading the configuration from conf/base.yaml\n"
BANNER = "W0105 10:00:00.0 77 torch/distributed/run.py:1] Setting OMP_NUM_THREADS environment\n"
SIGTERM = "W0105 10:10:30.0 7 torch/api.py:1] Received 15 death signal, shutting down workers\n"
LIMIT = "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-01-05T14:00 DUE TO TIME LIMIT ***\n"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


def failure(error, rank, gives_up=True):
    return traceback(error, rank) + agent_failure(1, 1) + (table(rank, 1, 1) if gives_up else "")


def later(text):
    return text.replace("10:10:", "10:20:")


def root_of(files):
    root = report(files).root_cause
    return root and (root.cause, root.ranks)


LAYOUTS = {
    "files": lambda nodes: {f"node{n}.log": text for n, text in enumerate(nodes)},
    "joined": "".join,
    "pods": lambda nodes: "".join(
        prefixed(f"[pod/training-worker-{n}/pytorch] ", "\n" + text) for n, text in enumerate(nodes)
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("victim", [SIGTERM, later(timeout(0) + agent_failure(0, -6, agent=5))])
@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_the_nodes_does_not_matter(layout, victim, order):
    nodes = [BANNER + STEPS + victim, BANNER + failure("KeyError: 1", 9)][::order]
    found = report(LAYOUTS[layout](nodes))
    assert [(f.cause, f.ranks) for f in found.findings] == [("process.exception", (9,))]


def test_a_node_that_prints_no_steps_restarts_too():
    first = START + failure(LOST, 1, gives_up=False) + START + STEPS
    other = START + failure(ECC, 9, gives_up=False) + START
    assert root_of(LAYOUTS["files"]([first, other])) is None


def test_a_node_that_was_replaced_belongs_to_its_own_attempt():
    survivor = START + failure(LOST, 1, gives_up=False) + START + STEPS
    assert root_of(LAYOUTS["files"]([survivor, failure(ECC, 9)])) is None
    assert root_of(LAYOUTS["files"]([survivor, later(failure(ECC, 9))])) == (
        "device.hardware",
        (9,),
    )


def test_each_launcher_counts_its_own_attempts():
    files = {
        "a/attempt_0/0/stderr.log": traceback("KeyError: 1", 0),
        "b/attempt_0/0/stderr.log": traceback(OOM, 8),
        "b/attempt_1/0/stdout.log": STEPS,
    }
    assert root_of(files) == ("process.exception", (0,))


def test_a_pod_that_restarts_alone_does_not_hide_the_cause():
    alone = "DistStoreError: Timed out after 901 seconds waiting for clients. 1/4 clients joined."
    files = {
        "pods/ns_master_a/main/0.log": failure(LOST, 1),
        "pods/ns_master_a/main/1.log": traceback(alone),
        "pods/ns_worker_b/main/0.log": failure("KeyError: 1", 9),
    }
    assert root_of(files) == ("process.exception", (9,))


def test_a_crash_that_leaves_the_others_to_the_time_limit_is_the_cause():
    assert root_of(STEPS + agent_failure(1, -9) + table(9, 1, -9) + LIMIT) == (
        "process.crash",
        (9,),
    )


def test_an_exit_just_before_the_time_limit_is_not():
    assert root_of(STEPS + agent_failure(1, 1) + LIMIT + SIGTERM) == ("process.terminated", ())


def test_an_exit_long_before_the_timeouts_is_the_cause():
    log = agent_failure(1, 1) + table(9, 1, 1) + later(timeout(0))
    assert root_of(log) == ("error.unexplained", (9,))


def test_a_traceback_without_a_label_is_of_the_rank_reported_after_it():
    others = later(
        timeout(0) + agent_failure(0, -6, pid=600, agent=5) + table(0, 0, -6, "gpu1", 600)
    )
    log = traceback("KeyError: 1") + agent_failure(1, 1) + table(9, 1, 1) + others
    assert root_of(log) == ("process.exception", (9,))


def test_a_failed_node_is_excluded_and_the_host_that_reports_it_is_not():
    stop = LIMIT.replace("TIME LIMIT", "NODE FAILURE")
    found = with_action(report(STEPS + "srun: error: Node failure on gpu3\n" + stop))
    assert (found.action, found.exclude) == ("exclude", ("gpu3",))


def test_a_checkpoints_error_names_the_ranks_that_had_it():
    error = "CheckpointException: CheckpointException ranks:dict_keys([2])"
    assert root_of("".join(traceback(error, rank) for rank in range(4)))[1] == (2,)


def test_a_rank_whose_output_is_filtered_is_not_silent():
    log = "using world size: 2\n" + prefixed("[rank0]:", timeout(0)) + table(0, 0, -6)
    assert root_of(log) == ("timeout.unexplained", ())


def test_a_loaders_error_is_shown_as_its_worker_raised_it():
    original = traceback("KeyError: 'label'", line=77, top="_worker_loop")
    error = f"KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal {original}"
    root = report(traceback(error, 3)).root_cause
    assert (root.summary, root.sites[0].line) == ("rank 3 raised KeyError: 'label'", 77)
