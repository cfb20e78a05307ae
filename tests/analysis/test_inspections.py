"""The stack dumps are of real processes. So are the RAS reports in tests/diagnose/nccl.

Those here are written after NCCL's manual, for jobs of several hosts and many communicators.
"""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_dumps import Recorder
from simulated_jobs import Job, call

from commsan import diagnose
from commsan.model.errors import InputError

SUMMARY = """\
NCCL version 2.27.3 compiled with CUDA 12.9
Job summary
===========

  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      2          4            1          8        8

Communicators... (0.00s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         2         4         8         8   RUNNING  MISMATCH
    1         2         1         4         4         8   RUNNING  MISMATCH

"""
BEHIND = """\
#{group}-0 (00000000000000a{group}) MISMATCH
  Communicator ranks have different AllReduce operation counts
  7 ranks have launched up to operation {count}
  Rank {rank} has launched up to operation 40 -- GPU 2 managed by process 906 on node 10.0.0.2

"""
DEAD = """\
DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 905 on node 10.0.0.2 managing GPU 1

#0-0 (00000000000000a0) INCOMPLETE
  Missing communicator data from 1 rank
  The missing rank: 5
"""


def text_report(count=41, group=0, rank=6):
    return SUMMARY + BEHIND.format(count=count, group=group, rank=rank)


def json_report(communicators):
    """`communicators` hold, for each global rank in them, its counts."""
    listed = [
        {
            "hash": f"0x{number}",
            "size": len(members),
            "ranks": [
                {
                    "rank": slot,
                    "host": f"10.0.0.{rank // 2}",
                    "pid": 900 + rank,
                    "nvml_dev": rank % 2,
                }
                | {"collective_counts": {"AllReduce": 0, "Broadcast": 0} | counts}
                for slot, (rank, counts) in enumerate(members.items())
            ],
        }
        for number, members in enumerate(communicators)
    ]
    return json.dumps({"nccl_version": "2.29.1", "communicators": listed}, indent=2) + "\n"


def verdict(folder, **files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return [(f.cause, f.severity, f.ranks, f.hosts) for f in diagnose(folder).findings]


def test_counts_that_differ_are_an_error_only_if_they_stay(tmp_path):
    behind = ("collective.missing-rank", (6,), ("10.0.0.2",))
    assert verdict(tmp_path, ras=text_report()) == [(behind[0], "warning", *behind[1:])]
    assert verdict(tmp_path, ras=text_report() * 2) == [(behind[0], "error", *behind[1:])]
    assert verdict(tmp_path, ras=text_report() + text_report(count=99)) == []


def test_a_rank_within_a_subgroup_is_not_taken_for_a_global_one(tmp_path):
    found = verdict(tmp_path, ras=text_report(group=1, rank=2) * 2)
    assert found == [("collective.missing-rank", "error", (), ("10.0.0.2",))]


def test_a_dead_process(tmp_path):
    assert verdict(tmp_path, ras=SUMMARY + DEAD) == [("peer.lost", "error", (5,), ("10.0.0.2",))]


def test_a_healthy_report(tmp_path):
    healthy = json_report([{rank: {"AllReduce": 3} for rank in range(4)}])
    assert verdict(tmp_path, text=SUMMARY, json=healthy) == []


def test_ranks_that_wait_in_another_communicator_are_not_blamed(tmp_path):
    one, two = {"AllReduce": 1}, {"AllReduce": 2}
    world = dict.fromkeys(range(4), one)
    report = json_report([world, {2: two, 3: one}, {0: two, 2: one}, {1: two, 3: one}])
    found = verdict(tmp_path, first="OK\n" + report, second=report)
    assert found == [("collective.missing-rank", "error", (3,), ("10.0.0.1",))]


def test_a_rank_that_launched_another_collective(tmp_path):
    report = json_report([{0: {"AllReduce": 1}, 1: {"Broadcast": 1}, 2: {"AllReduce": 1}}])
    assert verdict(tmp_path, ras=report * 2)[0][:3] == ("collective.op-mismatch", "error", (1,))


def test_a_rank_that_is_only_late_is_not_blamed_for_anothers_collective(tmp_path):
    counts = {0: {"AllReduce": 1}, 1: {"Broadcast": 1}, 2: {}, 3: {"AllReduce": 1}}
    found = verdict(tmp_path, ras=json_report([counts]) * 2)
    assert found[0][:3] == ("collective.op-mismatch", "error", (1,))


def test_a_cycle_between_communicators_blames_the_rank_whose_order_differs(tmp_path):
    one, two = {"AllReduce": 1}, {"AllReduce": 2}
    report = json_report([{0: two, 1: one, 2: two}, {0: one, 1: two, 2: one}])
    assert verdict(tmp_path, ras=report * 2)[0][:3] == ("deadlock.cycle", "error", (1,))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.sets(st.integers(0, 5), min_size=2), max_size=5), st.integers(0, 5), st.data())
def test_counts_lead_to_the_one_rank_that_stopped(members, culprit, data):
    groups = {str(number): sorted(ranks) for number, ranks in enumerate([*members, range(6)], 1)}
    programs = [[call("all_reduce", g) for g in groups if rank in groups[g]] for rank in range(6)]
    stop = data.draw(st.integers(0, len(programs[culprit]) - 1))
    ranks = Job(programs, groups, frozen={culprit: stop}).recording().ranks
    report = json_report(
        [{r: {"AllReduce": ranks[r].issued.get(g, 0)} for r in groups[g]} for g in groups]
    )
    with tempfile.TemporaryDirectory() as folder:
        (found,) = verdict(Path(folder), ras=report * 2)
    assert found[:3] == ("collective.missing-rank", "error", (culprit,))


def test_a_truncated_report_is_named(tmp_path):
    with pytest.raises(InputError, match="ras is truncated"):
        verdict(tmp_path, ras=json_report([{0: {}}])[:-40])


PROGRAM = """\
import faulthandler, signal, sys, threading
import distributed_c10d

def load_batch():
    print(flush=True); sys.stdin.read()

faulthandler.register(signal.SIGUSR1, open(sys.argv[2], "w"))
threading.Thread(target=threading.Event().wait, daemon=True).start()
load_batch() if sys.argv[1] == "2" else distributed_c10d.all_reduce()
"""


@pytest.fixture
def ranks(tmp_path):
    """Three processes, of which two block in a function that is named like torch's."""
    (tmp_path / "train.py").write_text(PROGRAM)
    stand_in = "import sys\ndef all_reduce():\n    print(flush=True); sys.stdin.read()\n"
    (tmp_path / "distributed_c10d.py").write_text(stand_in)
    (tmp_path / "stacks").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    processes = [
        subprocess.Popen([sys.executable, "train.py", str(rank), f"stacks/rank{rank}.txt"], **pipes)
        for rank in range(3)
    ]
    for process in processes:
        process.stdout.readline()
    yield processes
    for process in processes:
        process.communicate()


def spy(process, *options):
    program = shutil.which("py-spy", path=str(Path(sys.executable).parent)) or shutil.which(
        "py-spy"
    )
    if not program:
        pytest.skip("needs py-spy")
    done = subprocess.run(
        [program, "dump", "--pid", str(process.pid), *options], capture_output=True
    )
    if done.returncode:
        pytest.skip("py-spy may not attach here")
    return done.stdout.decode()


def assert_rank_2_is_loading(folder, certainty):
    report = diagnose(folder)
    (finding,) = report.findings
    assert finding.summary == "rank 2 is in load_batch while ranks 0-1 wait in all_reduce"
    assert (finding.sites[0].line, finding.certainty) == (5, certainty)
    assert [group.ranks for group in report.stacks] == [(2,), (0, 1)]


def test_faulthandler_dumps(tmp_path, ranks):
    for process in ranks:
        process.send_signal(signal.SIGUSR1)
    for process in ranks:
        process.stdin.close()
        process.stdin = None
        process.wait()
    assert_rank_2_is_loading(tmp_path / "stacks", "possible")


@pytest.mark.parametrize("options", [(), ("--json",), ("--locals",)])
def test_two_samples_by_py_spy(tmp_path, ranks, options):
    for rank, process in enumerate(ranks):
        (tmp_path / "stacks" / f"rank{rank}.txt").write_text(spy(process, *options) * 2)
    assert_rank_2_is_loading(tmp_path / "stacks", "likely")


def test_one_file_of_many_processes_with_hosts_from_pdsh(tmp_path, ranks):
    lines = [
        f"node{rank}: {line}\n"
        for rank, process in enumerate(ranks)
        for line in [f"RANK={rank}", *spy(process).splitlines()]
    ]
    (tmp_path / "all.txt").write_text("".join(lines))
    assert_rank_2_is_loading(tmp_path / "all.txt", "possible")
    assert diagnose(tmp_path / "all.txt").root_cause.hosts == ("node2",)


def stack(function, file="train.py"):
    return (
        'Process 7: python train.py\nPython v3.11.7 (python)\n\nThread 7 (idle): "MainThread"\n'
        f"    wait (threading.py:320)\n    {function} ({file}:31)\n    <module> (train.py:90)\n"
    )


WAITING = stack("all_reduce", "torch/distributed/distributed_c10d.py")


def test_a_stack_gives_the_line_where_the_dumps_culprit_is(tmp_path):
    Recorder(Job([[call("all_reduce")] * 2] * 3, frozen={1: 1})).write(tmp_path)
    found = verdict(tmp_path, spy_rank0=WAITING, spy_rank1=stack("save"), spy_rank2=WAITING)
    assert found == [("collective.missing-rank", "error", (1,), ())]
    site = diagnose(tmp_path).root_cause.sites[0]
    assert (site.rank, site.function, site.line) == (1, "save", 31)


def test_ranks_that_all_wait_alike_or_still_move_blame_no_one(tmp_path):
    worker = stack("_worker_loop", "torch/utils/data/_utils/worker.py")
    found = verdict(tmp_path, rank0=WAITING, rank1=WAITING, loader=worker)
    assert found == [("timeout.unexplained", "warning", (), ())]
    assert verdict(tmp_path, rank0=stack("step") + WAITING, rank1=WAITING + stack("step")) == []


def test_a_log_that_holds_a_stack_stays_a_log(tmp_path):
    log = "Fatal Python error: Segmentation fault\n\nThread 0x00007f (most recent call first):\n"
    found = verdict(tmp_path, rank3=log + '  File "train.py", line 3 in main\n')
    assert found[0][0] == "process.crash"


LINES = (text_report() + DEAD + WAITING + stack("save") + json_report([{0: {}}])).splitlines(True)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.sampled_from([SUMMARY, WAITING]), st.lists(st.sampled_from(LINES), max_size=30))
def test_shuffled_lines_never_stop_the_report(opening, lines):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rank0").write_text(opening + "".join(lines))
        assert diagnose(folder).scope


def ras_errors(*lines):
    heading = "#0-0 (00000000000000a0) ERROR\n  Asynchronous errors on 8 ranks\n"
    return SUMMARY + heading + "".join(f"  {line}\n" for line in lines)


def listed(rank, said="", gpu="0"):
    return f"Rank {rank}{said} -- GPU {gpu} managed by process {900 + rank} on node 10.0.0.{rank}"


CULPRIT = listed(5, " reported Unhandled CUDA error", "0 (NVML 5)")


@pytest.mark.parametrize(
    "others",
    [
        [],
        ["7 ranks reported Remote process error"],
        ["7 ranks reported System error"],
        ["2 ranks reported Remote process error", listed(0), listed(2)],
        ["2 ranks reported System error", listed(0), listed(2)],
    ],
)
def test_the_rank_with_an_error_of_its_own_is_named_with_the_hosts_gpu(tmp_path, others):
    (tmp_path / "ras").write_text(ras_errors(*others, CULPRIT))
    (finding,) = diagnose(tmp_path).findings
    assert (finding.ranks, finding.gpus) == ((5,), ("10.0.0.5:5",))
    assert finding.summary.endswith("unhandled CUDA error")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["8 ranks reported Invalid usage"], "error.unexplained"),
        (["8 ranks reported Remote process error"], "peer.lost"),
        ([listed(1, " reported Remote process error")], "peer.lost"),
    ],
)
def test_errors_that_single_out_no_rank_blame_none(tmp_path, lines, cause):
    assert verdict(tmp_path, ras=ras_errors(*lines)) == [(cause, "error", (), ())]


def test_a_dead_process_is_placed_on_the_hosts_gpu(tmp_path):
    (tmp_path / "ras").write_text(SUMMARY + DEAD.replace("GPU 1", "GPUs 0,1 (NVML 6,7)"))
    assert diagnose(tmp_path).root_cause.gpus == ("10.0.0.2:6",)
