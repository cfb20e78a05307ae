"""The root cause is chosen by causality, across ranks and across attempts."""

import json
import re
from pathlib import Path

import pytest
from logged import (
    LOST,
    OOM,
    STEPS,
    agent_failure,
    call,
    init,
    nccl,
    prefixed,
    report,
    table,
    timeout,
    traceback,
    verdict,
)

import commsan
from commsan.readers.logs import calls as calls_module

DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
RETRIES = "x.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.7<1> with error 12, opcode 0"
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-01-05T10:00 DUE TO TIME LIMIT ***\n"
)
SIGTERM = "W0105 10:10:00.0 7 torch/api.py:1] Received 15 death signal, shutting down workers\n"
NCCL_ERROR = "RuntimeError: NCCL error in: x.cpp:1, unhandled system error, NCCL version 2.21.5"

FAILURES = {
    "the first error, not the loudest": (
        traceback(OOM, 3) + "".join(map(timeout, (0, 1, 2))) + table(0, 0, -6),
        ("process.device-oom", (3,)),
    ),
    "an exception that is printed after its fallout": (
        traceback(LOST, 0) + traceback("KeyError: 1", 1),
        ("process.exception", (1,)),
    ),
    "an exception behind a finally": (
        traceback("KeyError: 1", 1) + prefixed("[rank1]: ", DURING) + traceback(LOST, 1),
        ("process.exception", (1,)),
    ),
    "an error in clean-up": (
        traceback(LOST) + DURING + traceback("AttributeError: close"),
        ("peer.lost", ()),
    ),
    "the reason that follows terminate": (
        f"terminate called after throwing an instance of 'gloo::IoException'\n  what():  {LOST}",
        ("peer.lost", ()),
    ),
    "advice to set a log level, which is not the line's own level": (
        "Test NCCL failure 'unhandled system error (run with NCCL_DEBUG=INFO for details)'",
        ("error.unexplained", ()),
    ),
    "a message that runs into a traceback": (
        "Error while creating shared memory segment /dev/shm/nccl-a, " + traceback(NCCL_ERROR),
        ("host.shared-memory", ()),
    ),
    "a wrapper": (
        traceback(OOM) + DURING + traceback("RuntimeError: the step failed"),
        ("process.device-oom", ()),
    ),
    "a killed rank, whose peers see the fabric fail": (
        init(0, 4) + f"gpu0:100:110 [0] {RETRIES}\n" + table(3, 1, -9),
        ("process.crash", (3,)),
    ),
    "an abort by the watchdog": (timeout(0) + agent_failure(0, -6), ("timeout.unexplained", ())),
    "a hang that runs into the time limit": (timeout(0) + TIME_LIMIT, ("timeout.unexplained", ())),
    "errors after the time limit": (
        TIME_LIMIT + traceback("OSError: closed", 1) + traceback(LOST, 0),
        ("process.terminated", ()),
    ),
    "a signal after a peer was lost": (traceback(LOST, 0) + SIGTERM, ("peer.lost", ())),
    "hardware before the kernel fault that it causes": (
        traceback("RuntimeError: CUDA error: unspecified launch failure", 0) + traceback(ECC, 1),
        ("device.hardware", (1,)),
    ),
    "the OOM killer behind a SIGKILL": (
        table(3, 1, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\n",
        ("process.host-oom", (3,)),
    ),
    "an error caught long before": (
        traceback(OOM, top="main") + STEPS + timeout(0),
        ("timeout.unexplained", ()),
    ),
    "buffered output after a fatal error": (
        traceback("KeyError: 1") + STEPS + table(1, 1, 1),
        ("process.exception", (1,)),
    ),
    "a warning that accounts for a generic error": (
        "libibverbs: Warning: RLIMIT_MEMLOCK is 32768 bytes.\n" + traceback(NCCL_ERROR),
        ("host.limits", ()),
    ),
    "a source line that mentions memory": (
        traceback("KeyError: 1", 0).replace("main()", 'retry("CUDA out of memory")'),
        ("process.exception", (0,)),
    ),
    "watchdogs that name different operations": (
        timeout(0) + timeout(1, op="BROADCAST") + timeout(2),
        ("collective.op-mismatch", (1,)),
    ),
    "watchdogs that name different sizes": (
        timeout(0) + timeout(1) + timeout(2, numel=9),
        ("collective.shape-mismatch", (2,)),
    ),
    "old watchdogs, which print no sequence number": (
        "".join(
            f"[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(OpType={op}, \n"
            for rank, op in enumerate(("BROADCAST", "ALLREDUCE", "BROADCAST"))
        ),
        ("collective.op-mismatch", (1,)),
    ),
    "NCCL's last error, which has lost its prefix": (
        traceback(f"{NCCL_ERROR}\nLast error:\nNET/OFI Something new", 2),
        ("network.rdma", (2,)),
    ),
    "a traceback quoted in a message": (
        "ERROR worker said: " + json.dumps(traceback("KeyError: 1")),
        ("process.exception", ()),
    ),
    "a watchdog of the default group, whose rank is global": (
        f"[PG ID 0 PG GUID 0(default_pg) Rank 6] watchdog thread terminated with exception: {ECC}",
        ("device.hardware", (6,)),
    ),
    "watchdogs of different groups": (
        timeout(0, group="4") + timeout(1, op="BROADCAST", group="5", place=0),
        ("timeout.unexplained", ()),
    ),
    "a rank whose counter is behind": (
        timeout(0) + "[rank1]: [PG ID 0 PG GUID 0 "
        "Rank 1] Got a dump signal. Last enqueued NCCL work: 89, last completed NCCL work: 89.",
        ("collective.missing-rank", (1,)),
    ),
    "the one silent rank": (
        "".join(init(rank, 4) for rank in range(4)) + "".join(map(timeout, (0, 1, 3))),
        ("collective.missing-rank", (2,)),
    ),
    "ranks that an excerpt leaves out": (
        "".join(map(timeout, (0, 1, 3))),
        ("timeout.unexplained", ()),
    ),
    "a host with another NCCL": (
        "".join(init(r, 6) + nccl(r, f"NCCL version 2.2{r // 4}.1+cuda12.4") for r in range(6))
        + traceback(LOST, 0),
        ("config.mismatch", (4, 5)),
    ),
}


@pytest.mark.parametrize("case", FAILURES)
def test_root_cause(case):
    log, expected = FAILURES[case]
    assert verdict(log) == expected
    assert sum(finding.severity == "error" for finding in report(log).findings) == 1


HEALTHY = {
    "caught": traceback("OSError: timed out", top="load") + STEPS,
    "caught at the top": traceback(OOM) + STEPS,
    "announced": "WARNING: shard failed, retrying:\n" + traceback("OSError: timed out"),
    "ignored": "Exception ignored in: <function close>\n" + traceback("OSError: closed"),
    "retried": "read failed (Connection reset by peer), retry 1/5\n",
    "a smaller batch": "CUDA out of memory, reducing the batch size to 4\n",
    "a warning": "2026-01-05 10:00:00 WARNING cache: OSError: [Errno 28] No space left on device\n",
    "teardown": STEPS + "Training finished\n[W105 10:00:00.1 TCPStore.cpp:1] recvValue failed\n",
    "an unknown NCCL warning": "gpu1:1:1 [0] x.cc:1 NCCL WARN Something new\n",
    "a slow start": "Waiting in store based barrier (world_size=4, worker_count=2)\n" * 3 + STEPS,
    "a restart that worked": traceback(OOM, 1) + agent_failure(1, 1) + STEPS,
}


@pytest.mark.parametrize("case", HEALTHY)
def test_alarming_lines_of_a_healthy_job(case):
    assert verdict(HEALTHY[case]) is None


CAUGHT, ENDED = traceback("KeyError: 1", top="upload"), "Training completed\n"


@pytest.mark.parametrize(
    ("log", "weight"),
    [
        (STEPS + ENDED + CAUGHT, ("warning", "likely")),
        (STEPS + "{'train_runtime': 12.5}\n" + CAUGHT, ("warning", "likely")),
        (STEPS + CAUGHT, ("error", "possible")),
        (ENDED + STEPS + CAUGHT, ("error", "possible")),
        ("Application startup complete.\n" + CAUGHT, ("error", "possible")),
        (STEPS + traceback(OOM, top="serve"), ("error", "likely")),
        (STEPS + ENDED + traceback("KeyError: 1"), ("error", "likely")),
        (STEPS + ENDED + CAUGHT + table(1, 1, 1), ("error", "likely")),
        (STEPS + ENDED + CAUGHT + timeout(0), ("error", "likely")),
    ],
)
def test_a_caught_exception_weighs_by_what_shows_that_the_job_failed(log, weight):
    (finding,) = report(log).findings
    assert finding.cause.startswith("process.")
    assert (finding.severity, finding.certainty) == weight


def test_a_symptom_says_so_and_what_to_set():
    root = report(timeout(0) + timeout(1)).root_cause
    assert root.certainty == "possible"
    assert root.context[0] == "ranks 0-1 wait in all_reduce #90"
    assert "TORCH_NCCL_DUMP_ON_TIMEOUT=1" in " ".join(root.fix)


@pytest.mark.parametrize(("version", "advised"), [("0.6.3", True), ("0.9.0", False)])
def test_advice_follows_the_version(version, advised):
    log = f"vLLM API server version {version}\ncustom_all_reduce.cuh:336 'invalid argument'"
    assert ("0.6.4" in " ".join(report(log).root_cause.fix)) == advised


def test_attempts_are_kept_apart_and_a_repeating_host_is_named():
    def attempt(error, pid):
        return init(3, 4, pid=pid) + traceback(error, 3) + agent_failure(1, 1, pid)

    root, *earlier = report(attempt(OOM, 200) + attempt(ECC, 300) + attempt(ECC, 400)).findings
    assert (root.cause, root.attempt, root.hosts) == ("device.hardware", 2, ("gpu1",))
    assert "gpu1 was at fault in 3 of 3 failed attempts" in root.context
    assert [(f.attempt, f.severity) for f in earlier] == [(1, "warning"), (0, "warning")]


def test_a_requeued_job_that_went_on_has_no_error():
    start = "Setting OMP_NUM_THREADS environment variable for each process\n"
    preempted = TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION")
    assert verdict(start + preempted + start + STEPS) is None
    assert verdict(start + preempted + start) == ("process.terminated", ())


def test_a_silent_restart_shows_in_the_agents_second_report():
    later = agent_failure(0, 1).replace("10:10:05", "10:12:00")
    log = traceback(OOM, 1) + agent_failure(1, 1) + traceback("KeyError: 1", 0) + later
    root, earlier = report(log).findings
    assert (root.cause, root.attempt, earlier.cause) == (
        "process.exception",
        1,
        "process.device-oom",
    )


def test_nodes_logs_joined_end_to_end_are_one_attempt():
    start = "W0105 10:00:00.0 77 torch/distributed/run.py:1] Setting OMP_NUM_THREADS environment\n"
    first = start + traceback(OOM, 1) + agent_failure(1, 1) + table(1, 1, 1)
    second = start + timeout(2) + agent_failure(0, -6).replace("10:10:05", "10:20:00")
    assert verdict(first + second) == ("process.device-oom", (1,))


def test_a_failure_long_after_a_preemption_is_the_cause():
    log = TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION") + STEPS + traceback("KeyError: 1", 2)
    assert verdict(log) == ("process.exception", (2,))


def world(size):
    return "".join(init(rank, size) for rank in range(size))


def test_a_message_in_a_subgroup_is_told_in_global_ranks():
    pair = init(1, 2, 0, "0xb", "0x22") + init(3, 2, 1, "0xb", "0x22")
    calls = call(1, "Send", 2, datatype=4, root=1, comm="0xb") + call(3, "Recv", 2, comm="0xb")
    root = report(world(4) + pair + calls).root_cause
    assert (root.summary, root.certainty) == (
        "rank 1 sends int64, rank 3 receives float32",
        "proven",
    )


def test_calls_that_agree_are_no_fault():
    calls = [call(rank, name, 3) for name in ("AllReduce", "AllGather") for rank in range(3)]
    assert verdict(world(3) + "".join(calls[:-1])) is None


def test_a_garbled_call_line_does_not_shift_the_count():
    first = call(0, "AllReduce", 2) + call(0, "Broadcast", 2)
    second = call(1, "AllReduce", 2).replace("datatype", "dat") + call(
        1, "Broadcast", 2, op_count=1
    )
    assert verdict(world(2) + first + second) is None


def test_past_the_limit_the_last_calls_are_matched_by_their_counter(monkeypatch):
    monkeypatch.setattr(calls_module, "MAX_BYTES", 20_000)
    monkeypatch.setattr(calls_module, "TAIL_BYTES", 5_000)
    calls = [
        call(rank, "AllReduce", 3, count=9 if (step, rank) == (99, 2) else 8, op_count=step)
        for step in range(100)
        for rank in range(3)
    ]
    root = report(world(3) + "".join(calls)).root_cause
    assert (root.cause, root.ranks, root.certainty) == ("collective.shape-mismatch", (2,), "likely")


def test_the_bundled_example():
    root = commsan.diagnose(Path(__file__).parents[2] / "examples/failed-job").root_cause
    assert (root.cause, root.ranks, root.hosts) == ("process.device-oom", (11,), ("gpu-02",))
    assert (root.sites[0].file, root.sites[0].line) == ("/workspace/trainer/model.py", 311)


@pytest.mark.parametrize(
    ("printer", "ranks", "who"), [(0, (1,), "rank 1"), (8, (), "rank 1 of a subgroup")]
)
def test_a_barrier_names_ranks_by_its_own_groups_count(printer, ranks, who):
    error = "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 600 ms"
    root = report(traceback(error, printer)).root_cause
    assert (root.ranks, root.summary) == (ranks, f"{who} never reached a barrier")


@pytest.mark.parametrize(("printer", "ranks"), [(0, (2,)), (8, ())])
def test_a_desync_report_names_ranks_by_its_own_groups_count(printer, ranks):
    desync = "  [2] finished collective #89, but didn't join collective #90 (count from 1)\n"
    root = report(timeout(printer, place=0) + desync).root_cause
    assert (root.cause, root.ranks) == ("collective.missing-rank", ranks)


def test_localhost_is_no_host_to_blame():
    failure = table(3, 1, -11)
    host = re.search(r"host +: (\S+)", failure)[1]
    assert report(failure).root_cause.hosts == (host,)
    assert report(failure.replace(host, "localhost")).root_cause.hosts == ()


@pytest.mark.parametrize(("count", "expected"), [(8, None), (4, "collective.shape-mismatch")])
def test_one_sided_calls_need_no_like_call_and_shift_no_count(count, expected):
    text = init(0, 2) + init(1, 2) + call(0, "PutSignal", 2, root=1) + call(0, "Signal", 2, 0)
    text += call(1, "WaitSignal", 2, 0) + call(0, "AllReduce", 2) + call(1, "AllReduce", 2, count)
    assert [finding.cause for finding in report(text).findings] == [expected] * bool(expected)
