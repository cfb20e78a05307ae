"""Whatever befalls commsan, the job goes on."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from jobs import COMMSAN
from supervised import commsan_with, eventually, forked, verdict

import commsan
from commsan.recorder.format import RING_SLOTS

JOB = [
    "sh",
    "-c",
    "echo before; touch ready; until [ -e go ]; do sleep .05; done; seq 99999; exit 5",
]
OUTPUT = "".join(f"{line}\n" for line in ["before", *range(1, 100000)])
WRONG_DTYPE = [("collective.dtype-mismatch", "error", "proven", (0, 1))]


def on_small_disk(size, command):
    """Return a command line under which the folder "disk" is a file system of its own."""
    private = ["unshare", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], stderr=-3).returncode:
        pytest.skip("a full disk needs a mount namespace")
    mount = f'mkdir disk && mount -t tmpfs -o size={size} none disk && exec "$@"'
    return [*private, "sh", "-c", mount, "sh", *command]


def test_a_killed_supervisor_leaves_the_output_flowing_and_no_litter(stage):
    running = stage.start(JOB)
    stage.reached("ready")
    running.process.kill()
    running.process.wait()
    stage.open("go")
    eventually(lambda: not running.survivors())
    assert running.stdout == OUTPUT
    assert not list((stage.folder / "tmp").iterdir())


@pytest.mark.frameworks
def test_a_stopped_supervisor_loses_records_but_never_holds_up_or_blames_the_job(stage):
    running = stage.start(forked("flood", ranks=[0]), env={"CALLS": str(RING_SLOTS)})
    eventually(lambda: running.live_report()["scope"])
    running.process.send_signal(signal.SIGSTOP)
    stage.open("go")
    stage.reached("past0")
    running.process.send_signal(signal.SIGCONT)
    stage.open("end")
    outcome = running.finish()
    assert (outcome.status, outcome.stdout, outcome.errors) == (0, "rank 0 done\n", [])
    assert any("some calls went unchecked" in gap["summary"] for gap in outcome.report["gaps"])
    assert outcome.report["groups"][0]["ops"] == RING_SLOTS + 5


@pytest.mark.frameworks
def test_time_spent_suspended_is_no_stall(stage):
    running = stage.start(forked("late"), "--stall-limit", "8")
    stage.reached("ready0", "ready1")
    eventually(lambda: running.live_report()["scope"].startswith("2 ranks"))
    running.signal_all(signal.SIGSTOP)
    time.sleep(9)
    running.signal_all(signal.SIGCONT)
    time.sleep(1)
    stage.open("go", "end")
    assert running.finish().status == 0


def test_an_unwritable_out_still_gives_the_verdict(stage):
    stage.open("file", "go")
    outcome = stage.run(forked("wrong_dtype"), out="file/out")
    assert (outcome.status, outcome.stdout.count("done")) == (1, 2)
    assert "file/out cannot be written (Not a directory)" in outcome.stderr
    assert verdict(commsan.diagnose(next((stage.folder / "tmp").glob("commsan-*")))) == WRONG_DTYPE


def test_an_out_that_fills_up_still_gives_the_verdict(stage):
    run = [*COMMSAN, "run", "--out", "disk/out", "--", *forked("wrong_dtype")]
    stage.open("go")
    outcome = stage.start_bare(on_small_disk("8k", run)).finish()
    assert (outcome.status, outcome.stdout.count("done")) == (1, 2)
    assert "No space left" in outcome.stderr and "error[collective.dtype-m" in outcome.stderr


def test_no_room_for_the_rings_is_a_gap(stage):
    run = ["env", f"TMPDIR={stage.folder}/disk", *COMMSAN, "run", "--out", "out", "--"]
    outcome = stage.start_bare(on_small_disk("1m", [*run, *forked("healthy")])).finish()
    assert (outcome.status, outcome.stdout.count("done")) == (0, 2)
    assert any("No space left" in gap["summary"] for gap in outcome.report["gaps"])


def test_an_out_that_never_answers_does_not_keep_the_job_from_ending(stage):
    hang = """
import sys, time, commsan.supervisor.session as session
session.LAST_BEAT_S = 1
note = session.SupervisorThreads._note
def note_and_be_patient(*arguments):
    session.LAST_BEAT_S = 600  # for the report from memory
    note(*arguments)
session.SupervisorThreads._note = note_and_be_patient
def block(name, arguments):
    if name == "open" and "/stuck/" in str(arguments[0]):
        print("the disk hangs", file=sys.stderr, flush=True)
        time.sleep(999)
sys.addaudithook(block)
"""
    running = stage.start(forked("late"), out="stuck", commsan=commsan_with(hang))
    running.says("the disk hangs")
    stage.open("go", "end")
    outcome = running.finish()
    assert (outcome.status, outcome.stdout.count("done")) == (0, 2)
    assert "--out did not answer" in outcome.stderr and "no error found" in outcome.stderr


@pytest.mark.parametrize(
    "broken", ["ranks.spool.Spool.drain", "nodes.node.Node._beat", "nodes.leader.Leader.close"]
)
def test_a_bug_of_ours_leaves_the_jobs_output_and_status(stage, broken):
    module = f"commsan.supervisor.{broken.rsplit('.', 2)[0]}"
    bug = f"import {module}\ncommsan.supervisor.{broken} = lambda *_: 1 / 0"
    running = stage.start(JOB, commsan=commsan_with(bug))
    if "close" not in broken:
        running.says("commsan failed")
    stage.open("go")
    outcome = running.finish()
    assert (outcome.status, outcome.stdout) == (5, OUTPUT)
    assert "left the job alone: ZeroDivisionError" in outcome.stderr


def test_a_damaged_ring_costs_only_itself(stage):
    spoil = 'for spool in "$TMPDIR"/commsan-spool-*; do echo x > $spool/1.ring; done; exec "$@"'
    stage.open("go")
    outcome = stage.run(["sh", "-c", spoil, "sh", *forked("wrong_dtype")])
    assert verdict(outcome.report) == WRONG_DTYPE
    assert any("cannot be opened" in gap["summary"] for gap in outcome.report["gaps"])


def test_a_full_disk_behind_stdout_does_not_end_the_job(stage):
    stage.open("go")
    with open(os.path.join(os.sep, "dev", "full"), "wb") as full:
        assert stage.run(JOB, stdout=full, stderr=full).status == 5


def relay_of(running):
    def relays():
        children = psutil.Process(running.process.pid).children()
        with contextlib.suppress(psutil.Error):
            return [child for child in children if "-I" in child.cmdline()]

    return eventually(relays)[0]


def kill_relay(running):
    relay = relay_of(running)
    relay.kill()
    eventually(lambda: not relay.is_running())


def test_a_killed_relay_is_restarted_and_named(stage):
    running = stage.start(JOB)
    eventually(lambda: running.stdout)
    kill_relay(running)
    kill_relay(running)
    stage.open("go")
    outcome = running.finish()
    assert (outcome.status, outcome.stdout) == (5, OUTPUT)
    assert next(running.out.rglob("output.log")).read_text() == OUTPUT
    assert "output relay was killed by signal 9" in str(outcome.report["gaps"])
    assert not running.survivors()


def test_a_closed_pipe_still_ends_the_job_after_a_restart_of_the_relay(stage):
    running = stage.start(["yes"], stdout=subprocess.PIPE)
    running.process.stdout.read(2)
    kill_relay(running)
    running.process.stdout.close()
    assert running.finish().status == 128 + signal.SIGPIPE


def test_a_relay_that_cannot_be_restarted_is_named_and_does_not_hang_the_job(stage):
    lose_python = """
import sys
from commsan.supervisor.job.process import JobProcess
start = JobProcess.__init__
JobProcess.__init__ = lambda *args: setattr(sys, "executable", "/bin/false") or start(*args)
"""
    running = stage.start(JOB, commsan=commsan_with(lose_python))
    eventually(lambda: running.stdout)
    kill_relay(running)
    stage.open("go")
    assert "could not be restarted" in str(running.finish().report["gaps"])
