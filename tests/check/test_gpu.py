"""What `check` says will happen, beside what torch, NCCL and CUDA then do."""

import pickle
import shlex
import sys
from importlib import metadata

import pytest
from jobs import NCCL_ON_LOOPBACK, NCCL_PROGRAMS, execute, torchrun

pytestmark = pytest.mark.gpu

ONE_RANK = """\
import torch
import torch.distributed as dist

value = torch.ones(8, device="cuda")
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(value)
print("expandable:", torch.cuda.memory_snapshot()[0]["is_expandable"])
dist.destroy_process_group()
"""


@pytest.fixture
def claims(lint):
    """Return all that `check` says of some settings, for the versions that are installed."""
    import torch

    nccl = ".".join(map(str, torch.cuda.nccl.version()))

    def of(settings):
        report = lint(
            f"export {settings}", assume={"torch": metadata.version("torch"), "nccl": nccl}
        )
        return "\n".join(
            f"{f.severity}: {f.summary} {' '.join(f.context)}" for f in report.findings
        )

    return of


@pytest.fixture
def start(tmp_path):
    def run(settings, command=(sys.executable, "-c", ONE_RANK)):
        variables = dict(each.split("=", 1) for each in shlex.split(settings))
        return execute(command, tmp_path, NCCL_ON_LOOPBACK | variables, timeout=100)

    return run


@pytest.mark.parametrize(
    ("settings", "claim", "message"),
    [
        ("TORCH_NCCL_BLOCKING_WAIT=on", "booleans", "Invalid value for environment variable"),
        ("TORCH_NCCL_DUMP_ON_TIMEOUT=", "booleans", "Invalid value for environment variable"),
        ("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=long", "not a number", "Invalid value for environment"),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:true", "exactly True", "True"),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments=True", "no ':'", "Allocator"),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segment:True", "unknown option", "expandable_segment"),
        ("CUDA_VISIBLE_DEVICES=0,0", "CUDA refuses", "invalid device ordinal"),
    ],
)
def test_a_setting_that_is_said_to_end_the_job_does(claims, start, settings, claim, message):
    job = start(settings)

    assert claim in claims(settings)
    assert job.status != 0 and message in job.stderr, job.stderr


@pytest.mark.parametrize("settings", ["NCCL_ALGO=Rnig", "NCCL_PROTO=Simpel"])
def test_a_misspelt_algorithm_ends_a_job_of_several_ranks(claims, start, settings):
    job = start(settings, torchrun(2, NCCL_PROGRAMS, "trains"))

    assert "fails to start" in claims(settings)
    assert job.status != 0 and "invalid usage" in job.stderr, job.stderr


@pytest.mark.parametrize(
    ("settings", "claim", "message"),
    [
        ("NCCL_DEBUG=INFO NCCL_IB_DISABLE=true", "read as 0", "DISABLE set by environment to 0"),
        ("NCCL_DEBUG=INFO NCCL_BUFFSIZE=4M", "read as 4", "BUFFSIZE set by environment to 4."),
        ("NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COL", "NCCL skips it", "Init COMPLETE"),
        ("TORCH_NCCL_AVOID_RECORD_STREAMS=1", "only prints a warning", "is the default now"),
        ("PYTORCH_ALLOC_CONF=expandable_segments:True", None, "expandable: True"),
        (
            "PYTORCH_ALLOC_CONF=expandable_segments:True "
            "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128",
            "hides PYTORCH_ALLOC_CONF",
            "expandable: False",
        ),
    ],
)
def test_a_setting_is_read_as_check_says(claims, start, settings, claim, message):
    job = start(settings)

    assert claim in claims(settings) if claim else not claims(settings)
    assert job.status == 0 and message in job.stdout + job.stderr, job.stdout + job.stderr


def test_an_unknown_debug_level_logs_nothing(claims, start):
    job = start("NCCL_DEBUG=VERBOSE")

    assert "NCCL logs nothing" in claims("NCCL_DEBUG=VERBOSE")
    assert job.status == 0 and "NCCL" not in job.stdout


@pytest.mark.parametrize(
    ("setting", "claim"),
    [
        ("TORCH_NCCL_BLOCKING_WAIT=1", "leave no dump"),
        ("TORCH_FR_BUFFER_SIZE=0", "nothing to dump"),
    ],
)
def test_a_timeout_leaves_no_entries(claims, start, setting, claim, tmp_path):
    settings = f"TORCH_NCCL_DUMP_ON_TIMEOUT=1 TORCH_FR_DUMP_TEMP_FILE={tmp_path}/rank_ {setting}"
    job = start(f"{settings} TIMEOUT_S=15", torchrun(3, NCCL_PROGRAMS, "absent"))

    assert claim in claims(settings)
    assert job.status != 0 and "timeout" in job.stderr
    assert not any(pickle.loads(p.read_bytes()).get("entries") for p in tmp_path.glob("rank_*"))


@pytest.mark.parametrize("is_on", [False, True])
def test_the_extra_dump_aborts_a_healthy_rank(claims, start, is_on, tmp_path):
    settings = f"TORCH_NCCL_EXTRA_DUMP_ON_EXEC={is_on:d} TORCH_FR_DUMP_TEMP_FILE={tmp_path}/rank_"
    command = torchrun(2, NCCL_PROGRAMS, "leaves_early")
    job = start(f"{settings} TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=10", command)

    assert ("can abort a healthy job" in claims(settings)) == is_on
    assert (job.status != 0) == is_on, job.stderr
