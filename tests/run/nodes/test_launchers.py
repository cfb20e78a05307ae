"""Launchers on one machine."""

import shutil
import sys
import tempfile

import pytest
from jobs import ROOT, framework_python, marked_lines, torchrun
from netns import Cluster
from supervised import PROGRAM, eventually, forked, python, verdict

import commsan

CYCLE = [("deadlock.cycle", "error", "proven", (0, 1))]
RAISED = [("process.exception", "error", "proven", (1,))]


def assert_stopped_cleanly(running):
    outcome = running.finish()
    assert (outcome.status, verdict(outcome.report)) == (1, CYCLE), outcome.stderr
    eventually(lambda: not running.survivors())


@pytest.mark.parametrize(
    ("first_try", "cause"),
    [
        ("raising", "process.exception"),
        pytest.param("cycle", "deadlock.cycle", marks=pytest.mark.frameworks),
    ],
)
def test_torchrun_gets_to_restart_and_attempts_stay_apart(stage, first_try, cause):
    command = torchrun(2, PROGRAM, "fails_once", options=["--max-restarts=1"])
    outcome = stage.run(command, env={"FIRST_TRY": first_try})
    assert (outcome.status, outcome.stdout.count("done"), outcome.errors) == (0, 2, [])
    assert [(f["severity"], f["attempt"]) for f in outcome.having(cause)] == [("warning", 0)]
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


def test_spawn_passes_on_its_status_and_the_exception_is_traced(stage):
    outcome = stage.run([sys.executable, PROGRAM, "raising", "spawn"], "--error-exitcode", "9")
    assert (outcome.status, verdict(outcome.report)) == (1, RAISED)
    assert outcome.errors[0]["sites"][0]["line"] in marked_lines(PROGRAM)


def test_forked_loader_workers_are_not_ranks(stage):
    # The workers make a socket under TMPDIR, and the stage's path can be too long for one.
    outcome = stage.run(forked("loading"), env={"TMPDIR": tempfile.gettempdir()})
    assert (outcome.status, verdict(outcome.report), outcome.report["gaps"]) == (0, [], [])
    assert len(list(outcome.out.rglob("*.segment"))) == 2


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize("place", ["outside", pytest.param("inside", marks=pytest.mark.frameworks)])
def test_mpirun(stage, place):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-H", "localhost:2", "-np", "2"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo"]
    job = [sys.executable, PROGRAM, "cycle"]
    if place == "outside":
        assert_stopped_cleanly(stage.start([*mpirun, *job]))
    else:
        run = [sys.executable, "-m", "commsan", "run", "--out", "out", "--"]
        assert_stopped_cleanly(stage.start_bare([*mpirun, *run, *job]))


@pytest.mark.frameworks
def test_accelerate_launch(stage):
    launch = [framework_python("trainers"), "-m", "accelerate.commands.launch", "--multi_gpu"]
    options = ["--num_processes=2", "--num_machines=1", f"--main_process_port={stage.port}"]
    assert_stopped_cleanly(stage.start([*launch, *options, PROGRAM, "cycle"]))


@pytest.mark.frameworks
@pytest.mark.parametrize("scenario", ["cycle", "raising"])
def test_deepspeed_launcher(stage, scenario):
    launch = [framework_python("trainers"), "-m", "deepspeed.launcher.runner", "--no_local_rank"]
    options = ["--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={stage.port}"]
    running = stage.start([*launch, *options, PROGRAM, scenario])
    if scenario == "cycle":
        assert_stopped_cleanly(running)
    else:
        assert verdict(running.finish().report) == RAISED


def test_attach_gives_one_verdict_and_leaves_the_job_alone(stage):
    (stage.folder / "psutil.py").write_text("raise ImportError('a file of the job, not ours')")
    program = "import sys, commsan, rank_program as p; commsan.attach('out'); p.play('wrong_dtype')"
    env = {"PYTHONPATH": str(PROGRAM.parent), "WORLD_SIZE": "2"}
    ranks = [stage.start_bare(python(program), env={**env, "RANK": str(n)}) for n in range(2)]
    eventually(lambda: any("error[collective.dtype-mismatch]" in each.stderr for each in ranks))
    stage.open("go")
    assert [running.finish().status for running in ranks] == [0, 0]
    eventually(lambda: not any(running.survivors() for running in ranks))
    expected = [("collective.dtype-mismatch", "error", "proven", (0, 1))]
    assert verdict(ranks[0].live_report()) == verdict(commsan.diagnose(ranks[0].out)) == expected


@pytest.mark.frameworks
@pytest.mark.netns
@pytest.mark.parametrize("flags", [[], ["--fault"]])
def test_ray_actors(stage, flags):
    example = ROOT / "examples" / "ray" / "actors.py"
    command = [framework_python("ray"), example, *flags]
    # Ray listens on every interface, and its sockets' paths must be short.
    with Cluster(1) as cluster, tempfile.TemporaryDirectory() as short:
        running = stage.start_bare(command, env={"RAY_TMPDIR": short}, host=cluster.hosts[0])
        assert running.finish().status == 0, running.stderr
        eventually(lambda: not running.survivors())
    report = commsan.diagnose(running.out)
    expected = [("collective.dtype-mismatch", "error", "proven", (0, 1))] if flags else []
    assert (verdict(report), verdict(running.live_report()), report.gaps) == (
        expected,
        expected,
        (),
    )
