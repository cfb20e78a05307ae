"""Real dry runs that the supervisor has to end."""

import os
import signal
import sys
from pathlib import Path

import pytest
from jobs import COMMSAN, ROOT, assert_unharmed, execute, framework_python, marked_lines
from supervised import commsan_with

import commsan

PROGRAM = Path(__file__).with_name("program.py")
longer = pytest.mark.frameworks


def command(name, *flags, commsan=COMMSAN, python=sys.executable):
    options = ["--allow-side-effects", "--out", "out", "--ranks", "2", *flags]
    return [*commsan, "dry-run", *options, "--", python, str(PROGRAM), name]


def assert_incomplete(job, reason):
    assert (job.status, job.report["findings"]) == (3, []), job.stderr
    assert f"dry run incomplete: {reason}" in job.stderr and "error[" not in job.stderr


def assert_others_agree(job):
    written = commsan.load_report(job.out / "report.json")
    for later in (commsan.diagnose(job.out), commsan.status(job.out)):
        assert (later.dry_run, later.findings) == (written.dry_run, written.findings)


def test_steps_ends_an_endless_job_once_its_last_step_is_logged(tmp_path):
    job = execute(command("endless", "--steps", "2"), tmp_path)

    assert_unharmed(job)
    assert "no error found in a dry run of 2 ranks, 2 steps and" in job.stderr
    assert "rank 0 logged step 2" in job.stdout and "rank 1 logged step 2" in job.stdout
    assert (job.report["command"], job.report["timing"]) == ("dry-run", None)
    assert job.report["dry_run"]["ending"] == "step-limit"
    assert_others_agree(job)
    assert "dry run" in commsan.trace(job.out, tmp_path / "trace.json").gaps[0].summary


@longer
@pytest.mark.parametrize("name", ["prefetches", "pipeline", "serves_without_optimizer"])
def test_steps_ends_a_job_whose_ranks_cannot_all_wait_at_the_limit(name, tmp_path):
    job = execute(command(name, "--steps", "2"), tmp_path)

    assert_unharmed(job)
    assert (job.report["dry_run"]["ending"], job.report["dry_run"]["steps"]) == ("step-limit", 2)


@longer
def test_steps_that_deepspeed_skips_count_too(tmp_path):
    python = framework_python("trainers")
    start = command("overflows_in_every_step", "--steps", "2", python=python)

    job = execute(start, tmp_path, {"DS_ACCELERATOR": "cuda"})

    assert (job.status, job.report["dry_run"]["steps"]) == (0, 2), job.stderr


@pytest.mark.parametrize(
    ("name", "steps", "cause"),
    [
        ("hangs_on_the_device", "2", "deadlock.cycle"),
        pytest.param("logs_on_one_rank", "2", "p2p.unmatched", marks=longer),
        pytest.param("two_optimizers", "1", "collective.shape-mismatch", marks=longer),
    ],
)
def test_a_fault_at_the_end_of_the_last_step_is_found(name, steps, cause, tmp_path):
    job = execute(command(name, "--steps", steps), tmp_path)

    assert (job.status, [each["cause"] for each in job.errors]) == (1, [cause]), job.stderr


def test_a_ranks_gap_ends_the_job_and_blames_nobody(tmp_path):
    job = execute(command("meets_a_gap"), tmp_path)

    assert_incomplete(job, "this kernel needs a GPU")
    (site,) = job.report["dry_run"]["sites"]
    assert (site["rank"], {site["line"]}) == (1, marked_lines(PROGRAM, "gap"))
    assert_others_agree(job)


@longer
def test_ctrl_c_is_a_gap(stage):
    running = stage.start_bare(command("waits_for_a_signal"))
    running.says("rank 0 is ready")
    running.says("rank 1 is ready")
    os.killpg(running.process.pid, signal.SIGINT)

    assert_incomplete(running.finish(), "it was stopped from outside by SIGINT")
    assert not running.survivors()


@longer
def test_the_stall_limit_is_a_gap_while_a_rank_computes(tmp_path):
    job = execute(command("computes_for_ever", "--stall-limit", "3"), tmp_path)

    assert (job.status, job.errors) == (3, []), job.stderr
    assert "dry run incomplete: --stall-limit passed" in job.stderr


def test_the_job_ends_before_memory_does_and_no_earlier_report_is_left(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.json").write_text("{}")
    dwindling = commsan_with(
        "import os; from commsan.supervisor.dry_run import watch\n"
        "def spare(left=[1 << 20, 1 << 33]):\n"
        "    assert not (left[1:] and os.path.exists('out/report.json'))\n"
        "    return left.pop() if left[1:] else left[0]\n"
        "watch.spare_bytes = spare"
    )

    job = execute(command("endless", commsan=dwindling), tmp_path)

    assert_incomplete(job, "this machine ran out of memory")


def test_a_command_that_fails_before_any_rank_keeps_its_status(tmp_path):
    report = commsan.dry_run(["sh", "-c", "exit 7"], out=tmp_path, allow_side_effects=True)

    assert (report.job_status, report.is_incomplete, report.findings) == (7, True, ())


@pytest.mark.parametrize("wrong", [{"steps": 0}, {"stall_limit": -1}, {"on_hang": "ignore"}])
def test_a_wrong_argument_is_named(wrong, tmp_path):
    with pytest.raises(commsan.InputError, match=next(iter(wrong))):
        commsan.dry_run(["true"], out=tmp_path, **wrong)


def test_run_never_loads_the_simulation(tmp_path):
    loaded = "print('loaded', [m for m in sys.modules if 'commsan.simulation' in m])"
    supervisor = commsan_with(f"import atexit, sys; atexit.register(lambda: {loaded})")
    rank = (
        "import sys, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        f"dist.barrier(); dist.destroy_process_group(); {loaded}"
    )

    job = execute([*supervisor, "run", "--out", "out", "--", sys.executable, "-c", rank], tmp_path)

    assert job.stdout.splitlines() == ["loaded []"] * 2, job.stderr
    assert job.report["groups"] and job.report["dry_run"] is None


@longer
def test_a_mismatch_stops_hosts_that_never_wait_for_their_devices(tmp_path):
    flags = ("--out", "out", "--steps", "2", "--ranks", "3")
    script = ROOT / "examples" / "gpu_job.py"
    job = execute([*COMMSAN, "dry-run", *flags, "--", sys.executable, script], tmp_path)

    assert [error["cause"] for error in job.errors] == ["collective.shape-mismatch"], job.stderr
    assert (job.status, job.report["dry_run"]["ending"]) == (1, "stopped"), job.stderr
