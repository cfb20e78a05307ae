"""NCCL's plugin on a GPU: under torch's own backend, and with CuPy and JAX as the callers."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from fault_suite import GPU_LIMIT
from jobs import (
    NCCL_ON_LOOPBACK,
    NCCL_PROGRAMS,
    assert_unharmed,
    marked_lines,
    only_error,
    sanitize,
    torchrun_as_hosts,
)
from ports import free_port

pytestmark = pytest.mark.gpu

CALLERS = Path(__file__).with_name("other_callers.py")
DEVICE = ("--nccl-plugin", "device")


@pytest.fixture
def run(tmp_path):
    def run(program, name, *flags, ranks=3, **variables):
        if program == CALLERS and not find_spec(library := name.partition("_")[0]):
            pytest.skip(f"needs {library}")
        command = torchrun_as_hosts(ranks, program, name, free_port())
        return sanitize(command, tmp_path, *flags, env=NCCL_ON_LOOPBACK | variables, timeout=120)

    return run


@pytest.mark.parametrize("mode", ["calls", "device"])
def test_torchs_calls_are_counted_only_in_its_own_group(run, mode):
    job = run(NCCL_PROGRAMS, "healthy", "--nccl-plugin", mode, "--on-hang", "stop")

    assert_unharmed(job)
    assert job.report["gaps"] == []
    assert {str(group["backends"]) for group in job.report["groups"]} == {"{'cuda': 'nccl'}"}
    assert job.report["groups"][0]["communicators"]


@pytest.mark.parametrize("mode", ["calls", "device"])
@pytest.mark.parametrize("name", ["cupy_job", "jax_job"])
def test_another_callers_calls_are_counted(run, name, mode):
    job = run(CALLERS, name, "--nccl-plugin", mode, "--on-hang", "stop")

    assert_unharmed(job)
    assert job.stdout.count(f"result {16 * 3**3}.0") == 3
    assert [(group["ranks"], group["ops"]) for group in job.report["groups"]] == [([0, 1, 2], 3)]


def test_cupys_other_collective_is_named_with_its_line(run):
    job = run(CALLERS, "cupy_other_collective", "--halt")

    root = only_error(job, "collective.op-mismatch", [2])
    assert {site["line"] for site in root["sites"]} & marked_lines(CALLERS, "broadcast")


@pytest.mark.parametrize("mode", ["calls", "device"])
@pytest.mark.parametrize("name", ["cupy_absent", "jax_absent"])
def test_another_callers_absent_rank_is_named(run, name, mode):
    job = run(CALLERS, name, "--nccl-plugin", mode, *GPU_LIMIT)

    only_error(job, "collective.missing-rank", [2])


def test_a_deadlock_of_torchs_calls_is_found_with_the_devices_events(run):
    job = run(NCCL_PROGRAMS, "both_receive", *DEVICE, "--on-hang", "stop", *GPU_LIMIT, ranks=2)

    only_error(job, "deadlock.cycle", [0, 1])


def test_a_slow_device_is_named_from_its_kernels_times(run):
    job = run(NCCL_PROGRAMS, "slow_device", *DEVICE, NCCL_ALGO="Ring")

    assert_unharmed(job)
    assert job.report["timing"]["source"] == "device"
    assert [finding["ranks"] for finding in job.having("process.slow")] == [[2]], job.stderr


def test_a_trees_early_ends_blame_no_other_rank(run):
    job = run(NCCL_PROGRAMS, "slow_device", *DEVICE, NCCL_ALGO="allreduce:Tree")

    assert_unharmed(job)
    assert job.report["timing"]["source"] == "launch"
    assert all(finding["ranks"] == [2] for finding in job.having("process.slow")), job.stderr
