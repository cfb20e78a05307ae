"""A job cannot tell that it is supervised. None of this needs torch."""

import fcntl
import json
import os
import pty
import random
import signal
import struct
import subprocess
import sys
import termios

import pytest
from jobs import COMMSAN
from supervised import commsan_with, eventually, python

import commsan

# Counts signals until SIGUSR2, which comes after any second delivery would have.
COUNTER = """
import os, signal, sys
read, write = os.pipe()
os.set_blocking(write, False)
signal.set_wakeup_fd(write)
for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), lambda *_: None)
open("ready", "w").close()
heard = []
while (number := os.read(read, 1)[0]) != signal.SIGUSR2:
    heard.append(number)
    open(f"heard{len(heard)}", "w").close()
print(heard)
"""


@pytest.fixture
def terminal():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 31, 117, 0, 0))
    os.set_blocking(ours, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    yield ours, {**streams, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    os.close(ours)
    os.close(theirs)


def test_bytes_pass_through_both_ways(stage):
    data = random.Random(0).randbytes(12 << 20)
    (stage.folder / "in").write_bytes(data)
    with (stage.folder / "in").open("rb") as source:
        running = stage.start(["cat"], stdin=source, stdout=subprocess.PIPE)
    assert running.process.stdout.read() == data
    assert running.finish().status == 0
    kept = next(running.out.rglob("output.log")).read_bytes()
    assert kept.startswith(data[:1000]) and len(kept) < len(data)


def test_output_is_whole_when_commsan_exits_although_a_daemon_holds_it_open(stage):
    outcome = stage.run(["sh", "-c", "sleep 600 & seq 200000; printf end >&2"])
    assert outcome.stdout.split() == [str(n) for n in range(1, 200001)]
    assert outcome.stderr.startswith("end")


def test_joined_streams_keep_their_order(stage):
    script = "for n in $(seq 300); do echo o$n; echo e$n >&2; done"
    outcome = stage.run(["sh", "-c", script], stderr=subprocess.STDOUT)
    assert outcome.stdout.split()[:600] == [f"{s}{n}" for n in range(1, 301) for s in "oe"]


def test_a_closed_pipe_ends_the_job_as_it_would_have(stage):
    running = stage.start(["yes"], stdout=subprocess.PIPE)
    assert running.process.stdout.read(2) == b"y\n"
    running.process.stdout.close()
    assert running.finish().status == 128 + signal.SIGPIPE


def test_closed_streams_stay_closed_and_open_descriptors_stay_open(stage):
    job = "echo kept >&7; test ! -e /proc/$$/fd/0 -a ! -e /proc/$$/fd/1 -a ! -e /proc/$$/fd/2"
    command = [*COMMSAN, "run", "--out", "out", "--", "sh", "-c", job]
    outcome = stage.start_bare(["sh", "-c", 'exec "$@" 7>&1 <&- >&- 2>&-', "sh", *command]).finish()
    assert (outcome.status, outcome.stdout, outcome.errors) == (0, "kept\n", [])


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", 137)]
)
def test_exit_status(stage, script, status):
    assert stage.run(["sh", "-c", script]).status == status


def test_a_command_that_cannot_start_is_bad_usage_and_leaves_nothing(stage):
    running = stage.start(["no-such-launcher"])
    outcome = running.finish()
    assert outcome.status == 2
    assert outcome.stderr == "commsan: cannot run no-such-launcher: No such file or directory\n"
    eventually(lambda: not running.survivors())
    assert not outcome.out.exists() and not list((stage.folder / "tmp").iterdir())


@pytest.mark.parametrize("to", ["commsan", "the group", "each process"])
def test_each_signal_arrives_once(stage, to):
    running = stage.start(python(COUNTER))
    stage.reached("ready")
    numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    for count, number in enumerate(numbers, 1):
        if to == "each process":
            for process in reversed(running.survivors()):
                process.send_signal(number)
        else:
            (os.kill if to == "commsan" else os.killpg)(running.process.pid, number)
        stage.reached(f"heard{count}")
    running.process.send_signal(signal.SIGUSR2)
    outcome = running.finish()
    assert (outcome.status, json.loads(outcome.stdout)) == (0, numbers)


def test_a_signal_that_does_not_wake_the_main_thread_is_passed_on(stage):
    elsewhere = """
import os, signal, threading, time
def take():
    while not os.path.exists("ready"):
        time.sleep(0.05)
    time.sleep(0.5)  # for the main thread to be waiting
    signal.pthread_kill(threading.get_ident(), signal.SIGUSR2)
threading.Thread(target=take, daemon=True).start()
"""
    outcome = stage.run(python(COUNTER), commsan=commsan_with(elsewhere))
    assert (outcome.status, outcome.stdout) == (0, "[]\n")


def test_a_signal_to_the_group_just_before_the_job_starts_is_passed_on(stage):
    early = """
import os, signal
from commsan.supervisor.job.process import JobProcess
start = JobProcess.__init__
JobProcess.__init__ = lambda *arguments: os.killpg(0, signal.SIGTERM) or start(*arguments)
"""
    outcome = stage.run(["sleep", "600"], commsan=commsan_with(early))
    assert outcome.status == 128 + signal.SIGTERM


def test_an_ignored_signal_stays_ignored(stage):
    job = python("import signal; print(signal.getsignal(signal.SIGHUP).name)")
    outcome = stage.start_bare(["nohup", *COMMSAN, "run", "--", *job]).finish()
    assert outcome.stdout == "SIG_IGN\n"


def test_ctrl_c_arrives_once(stage, terminal):
    keyboard, streams = terminal
    running = stage.start(
        python(f"import sys; sys.stdout = open('log', 'w')\n{COUNTER}"), **streams
    )
    stage.reached("ready")
    os.write(keyboard, b"\x03")
    stage.reached("heard1")
    running.process.send_signal(signal.SIGUSR2)
    assert running.finish().status == 0
    assert (stage.folder / "log").read_text() == "[2]\n"


def test_a_terminal_stays_a_terminal_and_follows_its_window(stage, terminal):
    screen, streams = terminal
    job = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
# One write, or the echo of what is typed could land inside the line.
os.write(1, f"{[os.isatty(n) for n in range(3)]} {tuple(os.get_terminal_size(1))}\\n".encode())
open("ready", "w").close()
while signal.sigwait([signal.SIGWINCH]) and os.get_terminal_size(1).columns != 90:
    pass
print("typed", input())
"""
    running = stage.start(python(job), **streams)
    stage.reached("ready")
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 20, 90, 0, 0))
    os.write(screen, b"hello\n")
    assert running.finish().status == 0
    shown = os.read(screen, 1 << 16)
    assert b"[True, True, True] (117, 31)\r\n" in shown and b"typed hello\r\n" in shown


def test_the_jobs_own_sitecustomize_and_path_still_work(stage):
    (stage.folder / "own").mkdir()
    (stage.folder / "own" / "sitecustomize.py").write_text("MINE = True")
    job = python("import sys, sitecustomize as s; print(s.MINE, sys.path, sorted(sys.modules))")
    env = {"PYTHONPATH": f"{stage.folder / 'own'}{os.pathsep}relative"}
    bare = stage.start_bare(job, env=env).finish()
    assert bare.stdout.startswith("True") and stage.run(job, env=env).stdout == bare.stdout


def test_python_call_returns_the_status_and_restores_signal_handlers(tmp_path, capfd):
    before = signal.getsignal(signal.SIGTERM)
    report = commsan.run([sys.executable, "-c", "print('hi'); exit(3)"], out=tmp_path)
    assert (report.job_status, capfd.readouterr().out) == (3, "hi\n")
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("wrong", [{"on_hang": "kill"}, {"stall_after": 0}, {"on_finding": "a b"}])
def test_python_call_refuses_bad_options_before_it_starts_anything(tmp_path, wrong):
    with pytest.raises(commsan.InputError):
        commsan.run(["touch", tmp_path / "ran"], out=tmp_path, **wrong)
    assert not list(tmp_path.iterdir())
