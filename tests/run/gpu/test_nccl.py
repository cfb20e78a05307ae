"""`run` and `diagnose` on real NCCL. The ranks share one GPU, and talk over loopback sockets."""

import pytest
from jobs import (
    NCCL_ON_LOOPBACK,
    NCCL_PROGRAMS,
    assert_unharmed,
    execute,
    marked_lines,
    sanitize,
    torchrun,
)

import commsan

pytestmark = pytest.mark.gpu

# The ranks, the causes that fit, and the culprits.
FAULTS = {
    "message_dtype": (2, {"p2p.dtype-mismatch"}, {0, 1}),
    "other_collective": (3, {"collective.op-mismatch"}, {1}),
    "other_size": (3, {"collective.shape-mismatch"}, {1}),
    "absent": (3, {"collective.missing-rank"}, {2}),
    "both_receive": (2, {"deadlock.cycle"}, {0, 1}),
    "skipped_send": (3, {"p2p.unmatched"}, {1}),
    "out_of_memory": (2, {"process.device-oom"}, {1}),
    "buffer_written": (2, {"async.buffer-modified"}, {0}),
}


def run(name, ranks, folder, *flags, **variables):
    command = torchrun(ranks, NCCL_PROGRAMS, name)
    return sanitize(command, folder, *flags, env=NCCL_ON_LOOPBACK | variables, timeout=100)


def results(job):
    return sorted(line for line in job.stdout.splitlines() if line.startswith("result"))


@pytest.mark.parametrize("name", FAULTS)
def test_run_names_the_cause_the_rank_and_the_line(name, tmp_path):
    ranks, causes, culprits = FAULTS[name]
    job = run(name, ranks, tmp_path, "--on-hang", "stop", "--stall-limit", "20")

    (root,) = job.errors
    assert root["cause"] in causes and set(root["ranks"]) == culprits, job.stderr
    assert {site["line"] for site in root["sites"][:4]} & marked_lines(NCCL_PROGRAMS), job.stderr


@pytest.mark.parametrize("flags", [(), ("--strict", "--protect")], ids=["default", "opt-in"])
def test_a_healthy_job_is_quiet_and_unchanged(flags, tmp_path):
    plain = execute(torchrun(3, NCCL_PROGRAMS, "healthy"), tmp_path, NCCL_ON_LOOPBACK, timeout=100)
    job = run("healthy", 3, tmp_path, *flags)

    assert (job.status, job.errors, job.report["gaps"]) == (0, [], []), job.stderr
    assert results(job) == results(plain) != []
    assert job.report["groups"][0]["backends"] == {"cuda": "nccl"}


@pytest.mark.parametrize(
    "setting",
    [
        "EAGER=1",
        "TORCH_NCCL_BLOCKING_WAIT=1",
        "TORCH_NCCL_USE_COMM_NONBLOCKING=1",
        "TORCH_DISTRIBUTED_DEBUG=DETAIL",
    ],
)
def test_other_modes_of_the_backend_are_quiet_too(setting, tmp_path):
    variables = dict([setting.split("=")])

    job = run("trains", 2, tmp_path, "--on-hang", "stop", "--halt", **variables)

    assert_unharmed(job, *["config.conflict"] * ("BLOCKING_WAIT" in setting))


def test_nccl_refuses_two_ranks_that_both_begin_with_a_send(tmp_path):
    plain = execute(torchrun(2, NCCL_PROGRAMS, "both_send_first"), tmp_path, NCCL_ON_LOOPBACK, 100)
    job = run("both_send_first", 2, tmp_path)

    assert plain.status != 0 and "is neither AF_INET" in plain.stderr, plain.stderr
    assert [finding["cause"] for finding in job.errors] == ["p2p.unmatched"], job.stderr


def test_a_slow_host_is_named(tmp_path):
    job = run("slow_host", 3, tmp_path)

    assert_unharmed(job)
    assert [(f["ranks"], f["certainty"]) for f in job.having("process.slow")] == [([2], "possible")]


def test_no_other_rank_is_blamed_for_a_slow_device(tmp_path):
    job = run("slow_device", 3, tmp_path)

    assert_unharmed(job)
    assert all(finding["ranks"] == [2] for finding in job.having("process.slow")), job.stderr


def test_a_long_wait_that_ends_is_no_error(tmp_path):
    job = run("late", 3, tmp_path, "--on-hang", "stop", "--halt", "--stall-after", "8")

    assert_unharmed(job)
    assert "warning[process.slow]: rank 2 " in job.stderr


def test_graph_capture_is_left_alone_and_named_as_a_gap(tmp_path):
    job = run("captured", 2, tmp_path)

    assert job.status == 0, job.stderr
    assert any("CUDA graph" in gap["summary"] for gap in job.report["gaps"])


def test_two_backends_of_one_group_may_be_called_in_any_order(tmp_path):
    job = run("two_backends", 2, tmp_path)

    assert (job.status, job.errors) == (0, []), job.stderr


def test_an_early_free_is_only_a_warning(tmp_path):
    job = run("buffer_freed", 2, tmp_path)

    assert job.status == 0, job.stderr
    assert [f["severity"] for f in job.having("async.buffer-modified")] == ["warning"]


def test_protect_delivers_what_was_sent(tmp_path):
    job = run("buffer_written", 2, tmp_path, "--protect")

    assert job.stdout.count("received 1.0") == 2, job.stderr
    assert job.errors == []


def test_a_stalled_device_is_named_from_the_dumps(tmp_path):
    job = run("stalled_device", 3, tmp_path, "--stall-after", "15", "--stall-limit", "20")

    assert job.errors[0]["cause"] in ("device.stalled", "timeout.unexplained"), job.stderr
    assert set(job.errors[0]["ranks"]) <= {1}
    assert len(list(job.out.glob("flight/*/rank_?"))) == 3


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "buffer_written"])
def test_diagnose_reads_the_logs_and_dumps_of_an_unwrapped_job(name, tmp_path):
    ranks, causes, culprits = FAULTS[name]
    settings = {"TIMEOUT_S": "15", "NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,COLL"}
    settings |= {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/rank_"}
    job = execute(
        torchrun(ranks, NCCL_PROGRAMS, name), tmp_path, NCCL_ON_LOOPBACK | settings, timeout=100
    )
    (tmp_path / "job.out").write_text(job.stdout)
    (tmp_path / "job.err").write_text(job.stderr)

    root = commsan.diagnose(tmp_path).root_cause
    if name == "skipped_send" and root.certainty == "possible":
        assert root.ranks == ()  # the ranks that finished first left no dump
    else:
        assert root.cause in causes and set(root.ranks) == culprits
