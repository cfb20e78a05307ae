"""Debian's real Slurm, with a controller and two nodes in network namespaces."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from jobs import COMMSAN, ROOT
from netns import Cluster
from supervised import PROGRAM, eventually, python, verdict

pytestmark = [pytest.mark.netns, pytest.mark.frameworks]

RUN = [*COMMSAN, "run", "--out", "out"]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={home}/munge,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, login, home):
        self.login = login
        self.environ = {"SLURM_CONF": str(home / "slurm.conf")}

    def ask(self, *words):
        command = self.login.command(words)
        done = subprocess.run(
            command, env=os.environ | self.environ, capture_output=True, text=True
        )
        return done.stdout

    def start(self, stage, *words, **env):
        return stage.start_bare(words, host=self.login, env=self.environ | env)


@pytest.fixture(scope="module")
def slurm():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun", "munged"))):
        pytest.skip("needs Slurm and MUNGE")
    with tempfile.TemporaryDirectory() as folder, Cluster(2) as cluster:
        home, first = Path(folder), cluster.hosts[0]
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home))
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which stays unused
        (home / "key").write_bytes(os.urandom(64))
        made = Slurm(first, home)
        files = [f"--{name}-file={home / name}" for name in ("key", "pid", "log", "seed")]
        first.start(["munged", "--foreground", "--force", f"--socket={home}/munge", *files])
        eventually((home / "munge").exists)
        first.start(["slurmctld", "-D"], env=os.environ | made.environ)
        for host in cluster.hosts:
            (home / host.name).mkdir()
            host.start(["slurmd", "-D"], env=os.environ | made.environ)
        eventually(lambda: made.ask("sinfo", "-ho", "%D %T").strip() == "2 idle")
        yield made


def test_one_torchrun_on_each_node(stage, slurm):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400"]
    job = [*RUN, "--", *launcher, PROGRAM, "wide_cycle"]
    outcome = slurm.start(stage, "srun", "--nodes=2", "--kill-on-bad-exit", *job).finish()
    assert outcome.status and outcome.report["gaps"] == []
    assert verdict(outcome.report) == [("deadlock.cycle", "error", "proven", (0, 1, 2, 3))]
    assert len(list(outcome.out.glob("slurm-*"))) == 1


def test_one_task_for_each_rank(stage, slurm):
    job = [*RUN, "--", sys.executable, PROGRAM, "raising", "slurm"]
    outcome = slurm.start(stage, "srun", "-N2", "-n4", "--kill-on-bad-exit", *job).finish()
    assert outcome.status
    assert verdict(outcome.report) == [("process.exception", "error", "proven", (3,))]
    assert outcome.errors[0]["hosts"] == ["node1"]


def test_scancel_reaches_the_job_once_with_each_signal(stage, slurm):
    counter = """
import os, signal
numbers = [signal.SIGUSR1, signal.SIGTERM]
read, write = os.pipe()
os.set_blocking(write, False)
signal.set_wakeup_fd(write)
for number in numbers:
    signal.signal(number, lambda *_: None)
open("ready", "w").close()
first = os.read(read, 1)
open("warned", "w").close()
second = os.read(read, 1)
__import__("time").sleep(2)
os.write(write, b"\\0")
open("heard", "w").write(str(list(first + second + os.read(read, 9))))
"""
    running = slurm.start(stage, "srun", "-N1", "-Jcounter", *RUN, "--", *python(counter))
    stage.reached("ready")
    slurm.ask("scancel", "--name=counter", "--signal=USR1")
    stage.reached("warned")
    slurm.ask("scancel", "--name=counter")
    running.finish()
    eventually(lambda: not running.survivors())
    assert (stage.folder / "heard").read_text() == "[10, 15, 0]"


@pytest.mark.parametrize(
    ("error", "decision", "finishes"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "not retrying, as the action is 'fix'", 0),
        ("OSError: [Errno 116] Stale file handle", "requeue: retrying\n", 1),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "without node", 1),
    ],
)
def test_the_requeue_example(stage, slurm, error, decision, finishes):
    traceback = f'Traceback (most recent call last):\n  File "train.py", line 9, in main\n{error}'
    job = """
if [ -e failed ]; then hostname > finished; exit; fi
hostname > failed; echo "$(hostname):77:77 [0] NCCL INFO Bootstrap : Using eth0"; echo "$0"; exit 1
"""
    script = (ROOT / "examples/slurm/requeue.sbatch").read_text()
    (stage.folder / "job.sbatch").write_text(script.replace("--nodes=2", "--nodes=1"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm.start(stage, "sbatch", "job.sbatch", "sh", "-c", job, traceback, PATH=path).finish()
    eventually(lambda: not slurm.ask("squeue", "-h"), lambda: slurm.ask("squeue"))
    assert decision in "".join(log.read_text() for log in stage.folder.glob("slurm-*.out"))
    assert (stage.folder / "finished").exists() == finishes
    if "without" in decision:
        assert (stage.folder / "finished").read_text() != (stage.folder / "failed").read_text()
