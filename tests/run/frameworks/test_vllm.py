"""vLLM's own engine, with its workers on the CPU."""

import contextlib
import os
import re
import signal
import subprocess
import time

import psutil
import pytest
from jobs import ENVIRONMENT as QUIET
from jobs import Outcome, framework_python, only_error
from servers import (
    ENVIRONMENT,
    JOBS,
    assert_is_clean,
    assert_leads_with,
    isolated,
    sanitized,
    serve,
    ways_of,
)

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1000)]

IMPATIENT = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "15"}


def generate(*arguments):
    return [framework_python("vllm"), str(JOBS / "vllm_generate.py"), *arguments]


def fallout_of(finding):
    return "\n".join(row["summary"] for row in finding["fallout"])


@pytest.mark.parametrize(("parallelism", "group"), [("tensor", "tp"), ("pipeline", "pp:cpu")])
def test_the_same_tokens_and_no_alarm(parallelism, group, tmp_path):
    command = generate(parallelism, "--refuse")
    plain, job = serve(command, tmp_path), serve(sanitized(command), tmp_path)

    tokens = [re.findall(r"^tokens .*", each.stdout, re.MULTILINE) for each in (plain, job)]
    assert tokens[0] == tokens[1] and len(tokens[0]) == 2
    assert_is_clean(job)
    assert ways_of(job, group)["gloo"] > 16


def test_a_compiled_model_is_traced_through_the_same_files(tmp_path):
    """They are part of the key under which vLLM keeps what it has compiled."""
    command, env = generate("tensor", "--compiled"), {"VLLM_CPU_CI_ENV": "1"}  # Dynamo alone
    plain, job = serve(command, tmp_path, env), serve(sanitized(command), tmp_path, env)

    printed = [re.findall(r"^(?:tokens|traced) .*", each.stdout, re.M) for each in (plain, job)]
    assert printed[0] == printed[1] and "parallel_state.py" in printed[0][1]
    assert_is_clean(job)
    assert ways_of(job, "tp")["gloo"] > 16


def test_a_stopped_worker_among_four(tmp_path):
    command = generate("tensor", "pipeline", "--fault", "stop")
    job = serve(sanitized(command), tmp_path, {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "30"})

    root = only_error(job, "process.frozen", [1])
    assert "tokens [" in job.stdout and job.report["findings"] == [root]
    assert {rank for row in root["fallout"] for rank in row["ranks"]} == {0, 2, 3}


def test_a_stopped_worker_that_another_waits_for_in_a_collective(tmp_path):
    job = serve(sanitized(generate("tensor", "--fault", "stop")), tmp_path, IMPATIENT)

    root = only_error(job, "process.frozen", [1])
    assert root["sites"][0]["file"].endswith("/models/llama.py")
    assert "in all_reduce" in fallout_of(root) and "timed out" in fallout_of(root)
    assert "custom-all-reduce" not in str(root["fix"])


def test_a_stopped_worker_that_only_the_engine_waits_for(tmp_path):
    command = generate("pipeline", "--fault", "stop", "--place", "last", "--refuse", "--exit-well")
    job = serve(sanitized(command), tmp_path, IMPATIENT)

    root = only_error(job, "process.frozen", [1])
    assert root["fallout"][0] == {"summary": "idle, with no request from the engine", "ranks": [0]}
    assert "no such adapter" not in str(job.report["findings"])


@pytest.mark.parametrize(
    ("fault", "cause", "options"),
    [
        ("fail", "process.exception", ["tensor"]),
        ("fail", "process.exception", ["pipeline", "--place", "input", "--exit-well"]),
        ("crash", "process.crash", ["tensor", "--exit-well"]),
        ("sleep", "process.slow", ["tensor"]),
    ],
)
def test_a_faulty_worker_is_named_with_its_line(fault, cause, options, tmp_path):
    job = serve(sanitized(generate(*options, "--fault", fault)), tmp_path, IMPATIENT)

    root = only_error(job, cause, [1])
    assert_leads_with(root, "vllm_faults.py", fault)
    assert job.report["findings"] == [root] and "engine shut down" in fallout_of(root)


def test_a_worker_that_is_killed_while_idle(tmp_path):
    command = generate("pipeline", "--fault", "kill", "--place", "idle", "--exit-well")
    job = serve(sanitized(command), tmp_path, IMPATIENT)

    assert "out-of-memory killer" in only_error(job, "process.crash", [1])["fix"][0]


def test_a_worker_that_its_kernels_end_with_an_ipc_error(tmp_path):
    job = serve(sanitized(generate("tensor", "--fault", "ipc")), tmp_path, IMPATIENT)

    root = only_error(job, "device.ipc", [1])
    assert "--disable-custom-all-reduce" in root["fix"][0] and "0.6.4" not in str(root["fix"])


def test_an_idle_server_is_quiet_and_so_is_ctrl_c(tmp_path):
    command = [
        *(framework_python("vllm"), "-m", "vllm.entrypoints.cli.main", "serve"),
        *(str(JOBS / "tiny_llama"), "--host=127.0.0.1", "--tensor-parallel-size=2"),
        *("--worker-cls=vllm_cpu_kernels.Worker", "--load-format=dummy", "--dtype=float32"),
        *("--skip-tokenizer-init", "--enforce-eager", "--kv-cache-memory-bytes=16777216"),
        '--compilation-config={"custom_ops": ["none"]}',
    ]
    with interrupted(command, tmp_path, "Application startup complete", "--stall-after=4") as job:
        start_up, before = len(output_in(tmp_path)), recorded_bytes(tmp_path)
        time.sleep(20)
        assert "commsan" not in output_in(tmp_path)[start_up:]
        assert recorded_bytes(tmp_path) - before < 50_000

    assert (job.errors, job.report["gaps"]) == ([], []), output_in(tmp_path)
    assert {each["cause"] for each in job.report["findings"]} <= {"process.slow"}  # at start-up


@pytest.mark.parametrize("parallelism", ["tensor", "pipeline"])
def test_ctrl_c_in_the_middle_of_a_step_is_no_fault(parallelism, tmp_path):
    with interrupted(generate(parallelism, "--endless"), tmp_path, "tokens [") as job:
        pass

    assert "KeyboardInterrupt" in output_in(tmp_path)
    assert job.report["findings"] == [], output_in(tmp_path)


@contextlib.contextmanager
def interrupted(command, folder, ready, *flags):
    """Yield once a job has printed `ready`. Then press Ctrl-C, and wait for the report."""
    options = {"cwd": folder, "env": {**os.environ, **QUIET, **ENVIRONMENT}}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            isolated(sanitized(command, *flags)), stdout=log, stderr=log, **options
        )
    try:
        while ready not in output_in(folder):
            assert server.poll() is None, output_in(folder)
            time.sleep(0.5)
        yield Outcome(0, "", "", folder / "out")
        shell = psutil.Process(server.pid).children()[0]
        shell.children()[0].send_signal(signal.SIGINT)
        server.wait(120)
    finally:
        server.kill()
        server.wait()


def output_in(folder):
    return (folder / "log").read_text(errors="replace")


def recorded_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("out/*/*/*.segment"))
