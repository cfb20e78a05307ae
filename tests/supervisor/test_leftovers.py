"""Once commsan has returned, none of its code still runs, and the job's daemons are unharmed.

A daemon's output goes through `cat`, which has no environment and so is not among `survivors`.
The end of that output shows that it has gone.
"""

import contextlib
import os
import pty
import sys

import psutil
import pytest
from supervised import eventually, python

DAEMON = "(until [ -e go ]; do sleep .05; done; seq 99999; echo late >&2; touch lived) &"
FAILING = python("raise ValueError('bad')")


@pytest.mark.parametrize("script", ["true", "sleep 600 &", "sleep 600 >&- 2>&- &"])
def test_the_python_call_leaves_its_caller_no_child(stage, script):
    caller = f"""
import commsan, psutil
commsan.run(["sh", "-c", {script!r}], out="out")
print(psutil.Process().children())
"""
    running = stage.start_bare(python(caller))
    assert running.finish().stdout == "[]\n"
    assert [each.name() for each in running.survivors()] == ["sleep"] * script.count("sleep")


def is_ours(process):
    with contextlib.suppress(psutil.NoSuchProcess):  # the daemon's `sleep` comes and goes
        return process.name() not in ("sh", "sleep")


def test_a_daemon_goes_on_writing_and_nothing_outlives_it(stage):
    read, write = os.pipe()
    running = stage.start(["sh", "-c", DAEMON], stdout=write)
    os.close(write)
    assert running.finish().status == 0
    assert not [each for each in running.survivors() if is_ours(each)]
    stage.open("go")
    with open(read) as output:  # it ends when the last process has let go of it
        assert output.read().split() == [str(n) for n in range(1, 100000)]
    eventually(lambda: running.stderr.endswith("late\n"))
    stage.reached("lived")


def test_a_daemon_keeps_its_terminal(stage):
    screen, terminal = pty.openpty()
    running = stage.start(["sh", "-c", DAEMON.replace("99999", "1")], stdout=terminal)
    os.close(terminal)
    assert running.finish().status == 0
    stage.open("go")
    with open(screen, "rb") as shown:
        assert shown.readline() == b"1\r\n"
    stage.reached("lived")


def test_a_pager_ends_with_a_supervisor_that_is_hurried(stage):
    running = stage.start(FAILING, "--on-finding", "sh -c 'touch paging; exec sleep 600'")
    stage.reached("paging")
    running.process.terminate()
    assert running.finish().status == 1
    assert not running.survivors() and "--on-finding was ended" in running.stderr


def test_the_supervisor_of_attach_ends_with_its_rank_after_a_bug_of_ours(stage):
    (stage.folder / "site").mkdir()
    (stage.folder / "site" / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'sidecar' in str(sys.orig_argv):\n"
        "    from commsan.supervisor.ranks.spool import Spool\n"
        "    def fail(spool, done):\n"
        "        while not spool.has_writers: spool.drain()\n"
        "        open('failed', 'w').close(); 1 / 0\n"
        "    Spool.drain_until = fail\n"
    )
    rank = """
import os, time, commsan, torch.distributed as dist
commsan.attach("out")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
while not os.path.exists("failed"): time.sleep(0.05)
dist.destroy_process_group()
"""
    path = os.pathsep.join([str(stage.folder / "site"), *filter(None, [os.getenv("PYTHONPATH")])])
    running = stage.start_bare(python(rank), env={"PYTHONPATH": path})
    assert running.finish().status == 0
    eventually(lambda: not running.survivors())
    assert "commsan failed" in running.stderr
    assert not list((stage.folder / "tmp").glob("commsan-*"))


def test_the_supervisor_of_the_pytest_plugin_ends_before_pytest_does(stage):
    (stage.folder / "test_it.py").write_text("def test_it(): pass")
    command = [sys.executable, "-m", "pytest", "-p", "commsan.pytest_plugin", "--commsan"]
    running = stage.start_bare(command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert running.process.wait() == 0
    assert not running.survivors() and not list((stage.folder / "tmp").glob("commsan-*"))
