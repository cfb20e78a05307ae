"""One real pytest session holds a test for each way to start ranks, as torch is slow to import."""

import os
import re
import sys
import xml.etree.ElementTree as xml

import pytest
from jobs import ROOT, SUPPORT, execute

RANKS = """\
import os, sys, time
import torch
import torch.distributed as dist

def work(rank, store, fault):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    step(rank, fault)
    if fault == "linger": open(f"{store[7:]}{rank}", "w"), time.sleep(600)
    dist.destroy_process_group()

def step(rank, fault):
    if fault == "dtype":
        dist.all_reduce(torch.ones(4, dtype=[torch.int32, torch.float32][rank]))
    elif fault == "known":
        dist.all_reduce(torch.ones(4), op=[dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])
    elif fault == "hang":
        dist.recv(torch.ones(4), 1 - rank)
    dist.barrier()

def serve(rank, store, orders, done):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    while fault := orders.get():
        step(rank, fault)
        done.put(rank)
    dist.destroy_process_group()

if __name__ == "__main__":
    work(int(os.environ["RANK"]), "env://", sys.argv[1])
"""
TESTS = """\
import multiprocessing, os, subprocess, tempfile, time, unittest
import pytest
import torch.multiprocessing as mp
from jobs import torchrun, SUPPORT
from ranks import serve, work

def start(tmp_path, fault, method="fork", join=True):
    store = f"file://{tmp_path}/store"
    return mp.start_processes(work, (store, fault), 2, join, start_method=method)

def test_nothing(): pass
def test_healthy(tmp_path): start(tmp_path, "none")
def test_forked(tmp_path): start(tmp_path, "dtype")
def test_spawned(tmp_path): start(tmp_path, "dtype", "spawn")
def test_torchrun(): subprocess.run(torchrun(2, "ranks.py", "hang"), check=True)
def test_hang(tmp_path): start(tmp_path, "hang")
def test_after_hang(tmp_path): start(tmp_path, "none")
def test_suppressed(tmp_path): start(tmp_path, "known")

def test_ends_its_own_ranks(tmp_path):
    ranks = start(tmp_path, "linger", join=False).processes
    while len(list(tmp_path.glob("store?"))) < 2:
        time.sleep(0.1)
    [rank.terminate() for rank in ranks], [rank.join() for rank in ranks]

def test_faked_files(monkeypatch): monkeypatch.setattr(os, "listdir", lambda _: os.stat("none"))

def test_own_failure(tmp_path):
    start(tmp_path, "none")
    assert 1 == 2

def test_waits_for_ever(tmp_path):
    ranks = start(tmp_path, "hang", join=False)
    multiprocessing.SimpleQueue().get()

@pytest.mark.no_commsan
def test_left_out(tmp_path): start(tmp_path, "dtype")

@pytest.mark.xfail(strict=True)
def test_expected(tmp_path): start(tmp_path, "dtype")

class Case(unittest.TestCase):
    def test_unittest(self):
        start(tempfile.mkdtemp(dir=os.getcwd()), "hang")

class TestPool:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls, tmp_path_factory):
        context = multiprocessing.get_context("fork")
        store, done = f"file://{tmp_path_factory.mktemp('pool')}/store", context.SimpleQueue()
        queues = [context.SimpleQueue() for _ in range(2)]
        ranks = [context.Process(target=serve, args=(r, store, queues[r], done)) for r in (0, 1)]
        [rank.start() for rank in ranks]
        yield lambda fault: ([q.put(fault) for q in queues], [done.get() for _ in queues])
        [q.put(None) for q in queues], [rank.join() for rank in ranks]

    def test_pool_before(self, pool): pool("none")
    def test_pool_faulty(self, pool): pool("dtype")
    def test_pool_after(self, pool): pool("none")
"""
CONFIG = '[[suppress]]\ncause = "collective.arg-mismatch"\nreason = "known upstream"\n'


def session(folder, tests, *flags):
    """Return the outcome, and what each test that did not pass was told."""
    (folder / "ranks.py").write_text(RANKS)
    (folder / "test_it.py").write_text(tests)
    plugins = ["-p", "commsan.pytest_plugin", "-p", "xdist.plugin", "-o", "junit_logging=all"]
    command = [sys.executable, "-m", "pytest", *plugins, "--junitxml=results.xml", *flags]
    path = os.pathsep.join([str(SUPPORT), str(ROOT / "src")])
    outcome = execute(command, folder, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": path})
    told = {}
    if (folder / "results.xml").exists():
        for case in xml.parse(folder / "results.xml").iter("testcase"):
            problems = (each.text for each in case if each.tag in ("failure", "error"))
            told[case.get("name")] = told.get(case.get("name"), "") + "".join(problems)
    return outcome, told


@pytest.fixture(scope="module")
def main_session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    (folder / "commsan.toml").write_text(CONFIG)
    return folder, *session(folder, TESTS, "--commsan")


def test_each_test_gets_its_own_verdict(main_session):
    _, outcome, told = main_session
    causes = {
        name: re.findall(r"^error\[(.*?)\]", text, re.M) for name, text in told.items() if text
    }
    assert causes == {
        "test_forked": ["collective.dtype-mismatch"],
        "test_spawned": ["collective.dtype-mismatch"],
        "test_pool_faulty": ["collective.dtype-mismatch"],
        "test_torchrun": ["deadlock.cycle"],
        "test_hang": ["deadlock.cycle"],
        "test_waits_for_ever": ["deadlock.cycle"],
        "test_own_failure": [],
        "test_unittest": [],
    }, outcome.stdout
    assert len(told) == 18 and outcome.status == 1
    assert "assert 1 == 2" in told["test_own_failure"]
    assert "ranks.py:13" in told["test_forked"]
    assert "error[deadlock.cycle]" in outcome.stdout.partition("_ Case.test_unittest _")[2]
    assert "commsan: checked the ranks of 15 tests" in outcome.stdout


def test_only_a_test_with_an_error_leaves_its_recordings(main_session):
    folder, _, told = main_session
    kept = told["test_forked"].rpartition(" are in ")[2].strip()
    assert (folder / kept / "report.html").exists()
    assert not list((folder / "commsan-out").glob("*healthy*"))


LATE_IMPORT = """\
import multiprocessing, sys, pytest

def rank(*arguments):
    import ranks
    ranks.work(*arguments)

def test_torch_is_first_imported_after_the_fork(tmp_path):
    assert "torch" not in sys.modules
    context = multiprocessing.get_context("fork")
    store = f"file://{tmp_path}/store"
    ranks = [context.Process(target=rank, args=(r, store, "dtype")) for r in (0, 1)]
    [each.start() for each in ranks], [each.join() for each in ranks]

@pytest.mark.parametrize("number", range(4))
def test_bystander(number): pass
"""


def test_under_xdist_only_the_guilty_test_fails(tmp_path):
    outcome, told = session(tmp_path, LATE_IMPORT, "--commsan", "-n", "2")
    failed = {name: text for name, text in told.items() if text}
    assert list(failed) == ["test_torch_is_first_imported_after_the_fork"], outcome.stdout
    assert "error[collective.dtype-mismatch]" in "".join(failed.values())
    assert "checked the ranks of 1 test\n" in outcome.stdout


UNTOUCHED = """\
import os, sys, threading
def test_it():
    ours = {name for name in sys.modules if name.startswith("commsan")}
    assert threading.active_count() == 1 and "torch" not in sys.modules
"""


def test_without_the_flag_it_does_nothing(tmp_path):
    checks = "    assert ours == {'commsan', 'commsan.pytest_plugin'}\n"
    checks += "    assert 'COMMSAN_RECORDER' not in os.environ and 'msgspec' not in sys.modules\n"
    outcome, _ = session(tmp_path, UNTOUCHED + checks)
    assert outcome.status == 0 and "commsan:" not in outcome.stdout, outcome.stdout


def test_with_the_flag_pytest_gains_no_thread_and_no_supervisor(tmp_path):
    check = "    assert 'commsan.supervisor' not in ours\n"
    outcome, _ = session(tmp_path, UNTOUCHED + check, "--commsan")
    assert outcome.status == 0 and "ranks of 0 tests" in outcome.stdout, outcome.stdout
    assert not (tmp_path / "commsan-out").exists()


def test_a_bad_config_is_a_usage_error(tmp_path):
    (tmp_path / "commsan.toml").write_text("[[suppress]]\ncause = 'p2p.unmatched'\n")
    outcome, _ = session(tmp_path, UNTOUCHED, "--commsan")
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert "commsan.toml: suppression 1 needs a reason" in outcome.stderr


GPU_TESTS = """\
import subprocess
import pytest, torch
import torch.distributed as dist
import torch.multiprocessing as mp
from jobs import torchrun

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() != 2 or not dist.is_nccl_available(), reason="needs two GPUs"
)

def work(rank, store, fault):
    torch.cuda.set_device(0 if fault == "shared" else rank)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
    value = torch.ones(2, device="cuda")
    if fault == "hang":
        works = [dist.irecv(value.clone(), 1 - rank), dist.isend(value, 1 - rank)]
        [each.wait() for each in works]
    if fault == "driver":
        torch.cuda.current_blas_handle()
    dist.all_reduce(value)
    assert value.tolist() == [2, 2]
    dist.destroy_process_group()

def start(tmp_path, fault, method="fork"):
    mp.start_processes(work, (f"file://{tmp_path}/store", fault), 2, start_method=method)

def test_one_gpu(): assert torch.ones(2, device="cuda").sum().item() == 2
def test_hang(tmp_path): start(tmp_path, "hang")
def test_forked(tmp_path): start(tmp_path, "none")
def test_not_simulated(tmp_path): start(tmp_path, "driver")
def test_shared(tmp_path): start(tmp_path, "shared")
def test_spawned(tmp_path): start(tmp_path, "none", "spawn")
def test_torchrun(): subprocess.run(torchrun(2, "ranks.py", "dtype"), check=True)
"""


def test_gpu_tests_run_on_simulated_gpus(tmp_path):
    outcome, told = session(tmp_path, GPU_TESTS, "--commsan-dry-run", "--commsan-gpus", "2")

    assert "4 failed, 3 passed" in outcome.stdout, outcome.stdout
    assert "checked the ranks of 6 tests, on simulated GPUs" in outcome.stdout
    assert "error[deadlock.cycle]" in told["test_hang"]
    assert "error[device.duplicate]" in told["test_shared"]
    assert "error[collective.dtype-mismatch]" in told["test_torchrun"]
    assert "incomplete" in told["test_not_simulated"] and "error[" not in told["test_not_simulated"]
