"""An inference server's workers: which of them is at fault, and what is no fault at all."""

import pytest
from logged import read, traceback
from msgspec.structs import replace

from commsan.analysis.recordings.analyzer import Analyzer
from commsan.analysis.recordings.final import FinalAnalysis
from commsan.model.frames import Frame, user_frames
from commsan.model.ops import Op
from commsan.model.python_source import no_python
from commsan.model.recording import (
    Ending,
    Limits,
    NodeState,
    RankSummary,
    RecordedException,
    RecordedGroup,
    RecordedThread,
    Worker,
)

VLLM = "/env/site-packages/vllm"
MODEL = Frame(f"{VLLM}/model_executor/models/llama.py", 231, "forward")
LOOP = Frame(f"{VLLM}/v1/executor/multiproc_executor.py", 1025, "worker_busy_loop")
HOURS = 36_000.0
KILLED = Ending(how="vanished", time_ns=10**10)
LEFT = {"ending": Ending(how="exited", time_ns=11 * 10**9), "has_left": True, "exit_code": 0}
TIMED_OUT = traceback("TimeoutError: RPC call to execute_model timed out.")


def worker(rank, taken=7, busy_s=None, dismissed=False, engine=0, **fields):
    frames = (LOOP,) if busy_s is None else (MODEL, LOOP)
    state = Worker(server="vLLM", engine=engine, taken=taken, busy_s=busy_s)
    return RankSummary(
        recording=str(rank),
        rank=rank,
        size=2,
        address="127.0.0.1:1",
        worker=replace(state, is_dismissed=True, dismissed_in=frames) if dismissed else state,
        threads=(RecordedThread(is_main=True, frames=frames),),
        **{"quiet_s": HOURS, "waited_s": HOURS, "is_sampled": True, "is_fresh": True} | fields,
    )


def stopped(rank, seconds=300.0, **fields):
    return worker(rank, is_stopped=True, is_fresh=False, frozen_s=seconds, **fields)


def examine(*ranks, status=None, signal="", limit=None):
    limits, final = Limits(stall_limit_s=limit), status is not None
    fields = {"limits": limits, "is_finished": final, "status": status, "signal": signal}
    nodes = [NodeState(node="a", run="", started_ns=0, ranks=ranks, **fields)]
    analyzer = Analyzer(lambda *_: ([], {}), None, None, no_python, None)
    return analyzer.examine(nodes, now=0.0, final=final), nodes


def verdicts(*ranks, **job):
    findings = examine(*ranks, **job)[0].report.findings
    return [(each.severity, each.cause, each.ranks) for each in findings]


def with_output(text, *ranks, **job):
    return FinalAnalysis(*examine(*ranks, **job), ()).report((), read({"output.log": text}), ())


def test_an_idle_server_is_quiet_for_hours():
    result, _ = examine(worker(0), worker(1), limit=60)
    assert (result.report.findings, result.stop, result.is_stalled) == ((), {}, False)


def test_a_busy_server_is_quiet_although_graphs_hide_its_calls():
    assert verdicts(worker(0, taken=8, busy_s=0.01), worker(1)) == []


@pytest.mark.parametrize("status", [0, 1])
def test_workers_that_are_killed_for_being_slow_to_leave_have_not_crashed(status):
    ranks = worker(0, dismissed=True, **LEFT), worker(1, dismissed=True, ending=KILLED)
    assert verdicts(*ranks, status=status) == []


@pytest.mark.parametrize(
    ("signal", "busy_s", "is_fault"),
    [
        ("SIGINT", None, False),
        ("SIGINT", 0.1, False),
        ("SIGTERM", None, False),
        ("SIGTERM", 0.1, True),
    ],
)
def test_a_signal_is_a_fault_only_if_it_cuts_work_short_unasked(signal, busy_s, is_fault):
    ranks = [worker(rank, busy_s=busy_s, **LEFT) for rank in (0, 1)]
    expected = [("error", "process.terminated", ())] if is_fault else []
    assert verdicts(*ranks, status=130, signal=signal) == expected


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize(
    "culprit", [{"taken": 6}, {"busy_s": 300.0}, {"taken": 6, "ending": KILLED}]
)
def test_a_stopped_worker_is_the_cause_of_the_engines_timeout(culprit, status):
    ranks = worker(0, dismissed=True, **LEFT), stopped(1, **culprit)
    (root,) = with_output(TIMED_OUT, *ranks, status=status).findings

    assert (root.severity, root.cause, root.ranks) == ("error", "process.frozen", (1,))
    assert root.fallout[0].ranks == (0,) and "timed out" in root.fallout[-1].summary
    assert "custom-all-reduce" not in str(root.fix)


def test_a_stopped_worker_is_a_warning_while_the_engine_may_yet_get_its_reply():
    assert verdicts(worker(0), stopped(1, taken=6, seconds=3)) == []
    assert verdicts(worker(0), stopped(1, taken=6)) == [("warning", "process.frozen", (1,))]
    result, _ = examine(worker(0), stopped(1, taken=6), limit=100)
    assert result.report.root_cause.ranks == (1,) and set(result.stop.values()) == {"stall"}


@pytest.mark.parametrize("culprit", [{}, {"taken": 6, "engine": 1}])
def test_a_stopped_worker_that_owed_nothing_has_not_failed_the_job(culprit):
    ranks = worker(0, dismissed=True, **LEFT), stopped(1, ending=KILLED, **culprit)
    assert verdicts(*ranks, status=1) == [("warning", "process.frozen", (1,))]


def test_a_worker_that_never_finishes_its_request_is_named_with_its_line():
    ranks = worker(0, dismissed=True, **LEFT), worker(1, busy_s=300.0, dismissed=True, **LEFT)
    root = examine(*ranks, status=0)[0].report.root_cause

    assert (root.cause, root.ranks, root.sites[0].file) == ("process.slow", (1,), MODEL.file)
    assert verdicts(worker(0), worker(1, busy_s=300.0)) == [("warning", "process.slow", (1,))]
    assert verdicts(worker(0, busy_s=300.0), worker(1, busy_s=300.0)) == []  # as while they compile


def test_a_killed_worker_fails_a_server_that_exits_well():
    killed = worker(1, ending=KILLED)
    survivor, also_killed = (
        worker(0, dismissed=True, **LEFT),
        worker(0, dismissed=True, ending=KILLED),
    )

    assert verdicts(survivor, killed, status=0) == [("error", "process.crash", (1,))]
    assert verdicts(also_killed, killed, status=0) == []


def test_an_exception_that_the_server_outlived_does_not_explain_a_crash():
    crashed = worker(1, ending=Ending(how="crashed", time_ns=1, detail="Segmentation fault"))
    ranks = worker(0, dismissed=True, **LEFT), crashed
    (root,) = with_output(traceback("KeyError: 'no such adapter'"), *ranks, status=1).findings

    assert (root.cause, root.ranks) == ("process.crash", (1,))


def test_a_call_that_failed_because_a_worker_crashed_is_only_fallout():
    fields = {"name": "tp", "description": "", "backends": {"cpu": "gloo"}, "timeout_s": 1800}
    groups = (RecordedGroup(key="tp", ranks=((0, 2, 1),), **fields),)
    call = Op(rank=0, index=1, group="tp", kind="all_reduce", seq=1, backend="gloo", state="failed")
    crash = Ending(how="crashed", time_ns=1, detail="Segmentation fault")
    survivor = worker(0, dismissed=True, groups=groups, recent=(call,), **LEFT)
    (root,) = examine(survivor, worker(1, groups=groups, ending=crash), status=0)[0].report.findings

    assert (root.cause, root.ranks, root.fallout[0].ranks) == ("process.crash", (1,), (0,))


def test_an_ipc_error_that_names_no_rank_is_that_of_the_worker_that_vanished():
    printed = "Failed: Cuda error /workspace/csrc/custom_all_reduce.cuh:455 'invalid argument'\n"
    versions = {"vllm": "0.28.0"}
    ranks = worker(0, dismissed=True, versions=versions, **LEFT), worker(1, ending=KILLED)
    (root,) = with_output(printed, *ranks, status=1).findings

    assert (root.cause, root.ranks, root.certainty) == ("device.ipc", (1,), "likely")
    assert "--disable-custom-all-reduce" in root.fix[0] and "0.6.4" not in str(root.fix)


def test_a_worker_that_raised_is_the_cause_and_the_job_is_not_stopped():
    failure = RecordedException(type="KeyError", message="1", frames=(MODEL,), from_peers=False)
    ranks = worker(0, busy_s=300.0), worker(1, failure=failure)
    (root,) = with_output(TIMED_OUT, *ranks, status=0).findings

    assert (root.cause, root.ranks) == ("process.exception", (1,))
    assert "timed out" in root.fallout[-1].summary and examine(*ranks)[0].stop == {}


@pytest.mark.parametrize("root", [VLLM, "/workspace/vllm/vllm"])
def test_a_site_is_in_the_model_and_not_in_the_parent_of_a_forked_worker(root):
    model = Frame(f"{root}/model_executor/models/llama.py", 231, "forward")
    below = [
        Frame(f"{root}/{file}", 1, "all_reduce")
        for file in (
            *(
                "distributed/device_communicators/cuda_communicator.py",
                "distributed/parallel_state.py",
            ),
            *("distributed/communication_op.py", "model_executor/layers/linear.py"),
        )
    ]
    above = Frame(f"{root}/v1/executor/multiproc_executor.py", 1, "worker_main"), Frame("a.py", 1)
    raising = replace(below[0], code="raise ValueError(size)")

    assert user_frames([*below, model, *above]) == [model]
    assert user_frames([raising, *below, model, *above]) == [raising]
    assert user_frames(below) == below[:1]
