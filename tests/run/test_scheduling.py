"""`diagnose --print`, `diagnose --each` and the Slurm script, from logs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from commsan.cli import main

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "slurm" / "requeue.sbatch"


def failure(error, host="gpu02"):
    """Return a log in which rank 1, on `host`, raises `error` and rank 0 then loses it."""
    return f"""\
0: gpu01:100:100 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 busId 10 commId 0xa - Init START
1: {host}:200:200 [0] NCCL INFO comm 0x2 rank 1 nranks 2 cudaDev 0 busId 10 commId 0xa - Init START
0: step 1 loss 2.5
1: [rank1]: Traceback (most recent call last):
1: [rank1]:   File "/job/train.py", line 40, in main
1: [rank1]:     loss.backward()
1: [rank1]: {error}
srun: error: {host}: task 1: Exited with exit code 1
"""


ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
OUT_OF_MEMORY = failure("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")
FAILED_GPU = failure(ECC)
BUG = failure("KeyError: 'label'")
PREEMPTION = """\
0: step 1 loss 2.5
slurmstepd: error: *** STEP 77.0 ON gpu01 CANCELLED AT 2025-01-01T03:00:00 DUE TO PREEMPTION ***
"""
CANCELLED = PREEMPTION.replace(" DUE TO PREEMPTION", "")
HEALTHY = "step 1 loss 2.5\nstep 2 loss 2.4\n"

STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scontrol": """case "$1 $2" in
        "show hostnames") tr , '\\n' <<<"$3" ;;
        "show job") echo "   ReqNodeList=(null) ExcNodeList=${EXCLUDED:-(null)}" ;;
        *) echo "scontrol $*" >>calls ;;
    esac""",
    "sbatch": 'echo "sbatch $2 $3 retries=$EARLIER_RETRIES ${SLURM_RESTART_COUNT-fresh}" >>calls',
    "commsan": f'exec "{sys.executable}" -m commsan "$@"',
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def submit(log, status=9, **variables):
    """Run the script on a job that prints `log`, and return what it asked of Slurm."""
    Path("bin").mkdir(exist_ok=True)
    for name, body in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    Path("printed").write_text(log)
    Path("calls").write_text("")
    environment = {
        "PATH": f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": "77",
        "SLURM_JOB_NODELIST": "gpu01,gpu02",
    }
    job = ["sh", "-c", f"cat printed; exit {status}"]
    result = subprocess.run(
        ["bash", SCRIPT, *job], env=environment | variables, capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    assert "commsan/cli" not in result.stderr
    return Path("calls").read_text().splitlines()


@pytest.mark.parametrize(
    ("log", "calls"),
    [
        (OUT_OF_MEMORY, []),
        (BUG, []),
        (CANCELLED, []),
        (HEALTHY, []),
        (PREEMPTION, ["scontrol requeue 77"]),
        (FAILED_GPU, ["sbatch --exclude=gpu02 --dependency=afterany:77 retries=1 fresh"]),
        (failure(ECC, host="container7"), ["scontrol requeue 77"]),
    ],
    ids=["memory", "bug", "cancelled", "no clue", "preemption", "GPU", "GPU on no known node"],
)
def test_script_retries_only_when_it_is_worth_it(log, calls):
    assert submit(log) == calls


def test_script_leaves_a_job_that_succeeded():
    assert submit(PREEMPTION, status=0) == []


def test_script_keeps_earlier_exclusions_and_counts_every_retry():
    assert submit(FAILED_GPU, EXCLUDED="gpu[07-09]", SLURM_RESTART_COUNT="1") == [
        "sbatch --exclude=gpu[07-09],gpu02 --dependency=afterany:77 retries=2 fresh"
    ]
    assert submit(FAILED_GPU, EARLIER_RETRIES="2", SLURM_RESTART_COUNT="1") == []


@pytest.mark.parametrize("first", [PREEMPTION, FAILED_GPU], ids=["preemption", "GPU"])
def test_script_decides_by_the_last_attempt(first):
    assert submit(first)
    assert submit(BUG, SLURM_RESTART_COUNT="1") == []


def test_script_excludes_a_host_on_its_second_network_error():
    dropped = (
        "1: gpu02:200:200 [0] transport/net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer "
        "10.0.0.1<4242> with error 12, opcode 0, len 0, vendor err 129\n1: [rank1]: Traceback"
    )
    log = failure("torch.distributed.DistBackendError: NCCL error: remote process exited")
    log = log.replace("1: [rank1]: Traceback", dropped)
    assert submit(log) == ["scontrol requeue 77"]
    [call] = submit(log.replace("00:", "01:"), SLURM_RESTART_COUNT="1")
    assert call.startswith("sbatch --exclude=gpu02 ")


def diagnose(*words, **logs):
    for name, text in logs.items():
        Path(name).write_text(text)
    result = CliRunner().invoke(main, ["diagnose", *words, *logs], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize(
    ("log", "status", "action", "hosts"),
    [(FAILED_GPU, 1, "exclude", "gpu02"), (BUG, 1, "fix", ""), (HEALTHY, 0, "unknown", "")],
    ids=["GPU", "bug", "healthy"],
)
def test_print(log, status, action, hosts):
    assert diagnose("--print", "action", job=log) == (status, f"{action}\n")
    assert diagnose("--print", "hosts", job=log) == (status, f"{hosts}\n")


def test_suppressed_finding_excludes_nothing():
    Path("commsan.toml").write_text('[[suppress]]\ncause = "device.*"\nreason = "a drill"\n')
    assert diagnose("--print", "hosts", job=FAILED_GPU) == (0, "\n")


XID = "Jan  1 03:00:00 gpu02 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"
WEEK = {
    "a": failure("KeyError: 'label'", host="gpu03"),
    "b": failure("KeyError: 'text'", host="gpu03"),
    "c": failure("ZeroDivisionError: division by zero", host="gpu03"),
    "d": XID,
    "e": XID,
    "f": HEALTHY,
}


def test_each_puts_repeat_offenders_first_and_survives_a_bad_path():
    status, output = diagnose("--each", "--format", "json", "gone", **WEEK)
    summary = json.loads(output)
    jsonschema.validate(summary, json.loads((ROOT / "docs" / "summary.schema.json").read_text()))
    assert status == 1
    assert [job["status"] for job in summary["jobs"]] == ["unreadable", *["failed"] * 5, "no-error"]
    assert [(t["name"], t["count"]) for t in summary["causes"]] == [
        ("process.exception", 3),
        ("device.hardware", 2),
    ]
    assert [(t["name"], t["jobs"]) for t in summary["hosts"]] == [
        ("gpu02", ["d", "e"]),
        ("gpu03", ["a", "b", "c"]),
    ]
    assert (summary["gpus"][0]["name"], summary["gpus"][0]["count"]) == ("gpu02:0000:3b:00", 2)
    text = diagnose("--each", "gone", **WEEK)[1]
    assert text.startswith("5 of 7 jobs failed, 1 unreadable; gpu02 is at fault in 2\n")


def test_each_redacts_a_host_wherever_it_stands():
    status, output = diagnose(
        "--each", "--redact", **{"gpu02.log": BUG.replace("gpu02", "x9")}, **WEEK
    )
    assert status == 1
    assert "gpu02" not in output


def test_each_exit_statuses():
    assert diagnose("--each", job=HEALTHY) == (0, "0 of 1 job failed\n")
    assert diagnose("--each", "gone", "lost")[0] == 2
    assert diagnose("--each", "--print", "action", job=HEALTHY)[0] == 2
