"""One job's files are never split, and separate jobs are never merged without a word."""

import json
import shutil
import tarfile
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import ROOT
from logged import LOST, OOM, STEPS, agent_failure, prefixed, traceback

import commsan
from commsan.api.evidence import Gathered
from commsan.cli.group import main

START = datetime(2026, 1, 5, 10, tzinfo=timezone.utc)
DUMPS = ROOT / "examples/failures/dumps"
BUG = "KeyError: 'label'"
XID = "NVRM: Xid (PCI:0000:1b:00): 79, pid=1, GPU has fallen off the bus."


def at(minutes, text, start=START):
    return prefixed(f"{start + timedelta(minutes=minutes):%Y-%m-%d %H:%M:%S} ", text)


def run(minutes, error=None, rank=0, start=START):
    """Return the log of five minutes of training, which may end in an error."""
    end = traceback(error, rank) if error else "Training complete"
    return at(minutes, STEPS, start) + at(minutes + 5, end, start)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("logs")


def grouped(folder, files, eager=False):
    write(folder, files)
    jobs = Gathered([str(folder)], None, eager).jobs
    return [sorted(name.removeprefix(f"{folder}/") for name in job.names) for job in jobs]


def each(*paths):
    result = CliRunner().invoke(main, ["diagnose", "--each", "--format", "json", *map(str, paths)])
    return [(job["path"], job["cause"]) for job in json.loads(result.output)["jobs"]]


def gaps(report):
    return " ".join(f"{gap.file} {gap.summary} {gap.remedy}" for gap in report.gaps)


@pytest.mark.parametrize(
    "names",
    [
        ("gpu-01.log", "gpu-02.log"),
        ("node-1001.log", "node-1002.log"),
        ("nid001234.out", "nid001240.out"),
        ("alpha.log", "beta.log"),
        ("rank0.log", "rank1.log"),
        ("0.log", "1.log"),
        ("train.27452.log", "train.27453.log"),
        ("worker-27452.out", "worker-27453.out"),
        ("pid_27452.err", "pid_27453.err"),
        ("train.out", "train.err"),
        ("slurm-77.out", "slurm-77.err"),
        ("train.o4711", "train.e4711"),
        ("slurm-4711-0.out", "slurm-4711-1.out"),
        ("train_4711_0.out", "train_4711_1.out"),
        ("train-4711-gpu01.out", "train-4711-gpu02.out"),
        ("slurm-4711.out", "4711/rank1.log"),
        ("slurm-4711.out", "ranks/rank1.log"),
        ("node0/train.log", "node1/train.log"),
        ("runs/node0/train.log", "runs/node1/train.log"),
        ("alpha/train.log", "beta/train.log"),
        ("none_ab12/attempt_0/0/stderr.log", "none_x9yz/attempt_0/0/stderr.log"),
        ("train_20260105_100001.log", "train_20260105_100003.log"),
        ("pods/ml_train-0_a1/main/0.log", "pods/ml_train-1_b2/main/0.log"),
    ],
)
@pytest.mark.parametrize("timed", [True, False])
def test_one_jobs_files_stay_together(logs, names, timed):
    # The second rank says nothing until it gives up, half an hour after the first has died.
    texts = (
        (run(0, OOM), at(35, traceback(LOST, 1)))
        if timed
        else (traceback(OOM, 0), traceback(LOST, 1))
    )
    write(logs, dict(zip(names, texts, strict=True)))
    report = commsan.diagnose(logs)
    assert report.scope.startswith("2 logs")
    assert "job" not in gaps(report)
    assert each(logs) == [("logs", "process.device-oom")]


@pytest.mark.parametrize(
    "names",
    [
        ("try-000.log", "try-001.log"),
        ("a/attempt_0/0/stderr.log", "a/attempt_1/0/stderr.log"),
        ("train.log.1", "train.log"),
        ("slurm-77.out", "slurm-77.restart1.out"),
    ],
)
def test_attempts_and_rotated_logs_stay_together(logs, names):
    assert grouped(logs, {names[0]: run(0, OOM), names[1]: run(3000, BUG)}) == [sorted(names)]


def test_nodes_in_different_zones_stay_together(logs):
    assert len(grouped(logs, {"a1.log": run(0), "a2.log": run(8 * 60)})) == 1


SEPARATE = [
    ("slurm-100.out", "slurm-900.out"),
    ("slurm-999.out", "slurm-1000.out"),
    ("slurm-100_1.out", "slurm-100_2.out"),
    ("train.o4711", "train.o4712"),
    ("train.o4711.1", "train.o4711.2"),
    ("4711.pbs01.OU", "4712.pbs01.OU"),
    ("lsf.4711.log", "lsf.4712.log"),
    ("gpt-481234.out", "bert-481299.out"),
    ("481234/node0.log", "481299/node0.log"),
    ("run1/train.log", "run2/train.log"),
    ("runs/large/train.log", "runs/small/train.log"),
    ("lr_0.1/train.log", "lr_0.2/train.log"),
    ("2026-01-05/10-00-00/train.log", "2026-01-06/09-00-00/train.log"),
    ("train_20260105_100000.log", "train_20260105_140000.log"),
]


@pytest.mark.parametrize(("old", "new"), SEPARATE)
def test_names_alone_part_jobs(logs, old, new):
    write(logs, {old: traceback(OOM, 0), new: traceback(BUG, 0)})
    report = commsan.diagnose(logs)
    assert [finding.cause for finding in report.findings] == ["process.exception"]
    assert report.root_cause.evidence[0].file == f"logs/{new}"
    assert "newest of 2 jobs" in report.scope
    assert "--each" in report.gaps[0].remedy
    assert [cause for _, cause in each(logs)] == ["process.exception", "process.device-oom"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (f"SLURM_JOB_ID=4711\n{OOM}\n", "slurmstepd: error: *** JOB 4712 ON gpu1 CANCELLED AT x\n"),
        (f"PBS_JOBID=4711.pbs01\n{OOM}\n", "PBS_JOBID=4712.pbs01\n"),
        (f"Subject: Job 4711: <train> in cluster <a> Exited\n{OOM}\n", "LSB_JOBID=4712\n"),
        (run(0, OOM), run(5000, BUG, rank=3)),
        (run(0, OOM), run(100)),
    ],
)
def test_ids_in_the_text_or_times_part_jobs(logs, old, new):
    assert grouped(logs, {"old.log": old, "new.log": new}) == [["new.log"], ["old.log"]]


def test_one_rank_under_two_launchers_is_two_jobs(logs):
    files = {
        f"{name}.log": traceback(BUG, 0) + agent_failure(0, 1, agent=agent)
        for name, agent in (("bert", 77), ("gpt", 78))
    }
    assert len(grouped(logs, files)) == 2


def test_a_time_outranks_an_id(logs):
    files = {"slurm-100.out": run(600, BUG), "slurm-101.out": run(0, OOM)}
    assert grouped(logs, files)[0] == ["slurm-100.out"]


@pytest.mark.parametrize(
    "files",
    [
        {"out-481234.out": traceback(OOM, 0), "out-481299.out": traceback(BUG, 1)},
        {"train_4711_0.out": traceback(OOM), "train_4711_1.out": traceback(BUG)},
        {"bert.log": STEPS + traceback(OOM), "gpt.log": "step 1 loss 0.25\n"},
        {"bert.out": "a\n", "bert.err": traceback(OOM), "gpt.out": "b\n", "gpt.err": "c\n"},
        {"small/train.log": traceback(OOM), "large/train.log": STEPS},
        {"node0.log": run(0, OOM), "node1.log": run(20_000, BUG, rank=8)},
    ],
)
def test_a_doubt_is_a_gap_and_proves_nothing(logs, files):
    write(logs, files)
    report = commsan.diagnose(logs)
    assert "may be another job's" in gaps(report)
    assert report.root_cause.certainty != "proven"
    assert len(each(logs)) == 2


def test_an_older_failure_does_not_fail_the_newest_job(logs):
    write(logs, {"slurm-100.out": run(0, OOM), "slurm-100.err": "", "slurm-900.out": run(900)})
    report = commsan.diagnose(logs)
    assert report.findings == ()
    assert [gap.file for gap in report.gaps] == ["logs/slurm-900.out"]
    assert "leaves out logs/slurm-100.out" in gaps(report)


def test_each_names_a_job_by_its_folder_and_keeps_single_jobs_as_given(logs):
    files = {f"run{n}/node{node}.log": run(n * 60, OOM, node) for n in (1, 2) for node in (0, 1)}
    write(logs, files | {"README.md": "Two runs.\n", "run2/config.yaml": "lr: 0.1\n"})
    assert [path for path, _ in each(logs)] == ["logs/run2", "logs/run1"]
    assert [path for path, _ in each("logs/run1", "logs/run2/")] == ["logs/run1", "logs/run2/"]


def test_jobs_in_an_archive_or_in_greps_output_are_parted_too(logs):
    files = {"slurm-100.out": f"{OOM}\n", "slurm-900.out": f"{BUG}\n"}
    write(logs, files)
    shutil.copytree(DUMPS, logs / "100")
    with tarfile.open("logs.tar", "w") as archive:
        archive.add(logs)
    Path("found.txt").write_text("".join(f"{name}:1:{text}" for name, text in files.items()))
    for path in ("logs.tar", "found.txt"):
        assert [cause for _, cause in each(path)] == ["process.exception", "process.device-oom"]
    gathered = Gathered(["logs.tar"], None)
    assert ["dump" in gathered.report(job).scope for job in gathered.jobs] == [False, True]


@pytest.mark.parametrize("form", ["train-{}.out", "{}/stderr.log"])
def test_the_tasks_of_a_large_job_are_no_job_ids(logs, form):
    assert len(grouped(logs, {form.format(n): at(0, STEPS) for n in (0, 1, 1022, 1023)})) == 1


def time_of(path):
    gathered = Gathered([str(path)], None)
    return datetime.fromtimestamp(gathered.time_of(gathered.jobs[0].others), timezone.utc)


@pytest.fixture(scope="module")
def dumped_at():
    return time_of(DUMPS)


@pytest.mark.parametrize(
    ("starts", "owner"), [((-2, 5000), "slurm-100.out"), ((-5000, -2), "slurm-900.out")]
)
def test_dumps_go_to_the_job_that_ran_at_their_time(logs, dumped_at, starts, owner):
    shutil.copytree(DUMPS, logs / "dumps")
    old, new = (run(minutes, start=dumped_at) for minutes in starts)
    jobs = grouped(logs, {"slurm-100.out": old, "slurm-900.out": new})
    assert [job[-1] for job in jobs if "dumps/rank_0" in job] == [owner]
    assert bool(commsan.diagnose(logs).root_cause) == (owner == "slurm-900.out")


def test_dumps_of_no_job_here_are_left_out(logs, dumped_at):
    shutil.copytree(DUMPS, logs / "dumps")
    write(logs, {f"slurm-{n}.out": run(n * 100, start=dumped_at) for n in (100, 900)})
    assert commsan.diagnose(logs).root_cause is None
    assert each(logs)[-1] == ("logs/dumps", commsan.diagnose(DUMPS).root_cause.cause)


def test_what_cannot_be_placed_is_only_possible(logs):
    write(logs, {"slurm-100.out": STEPS, "slurm-900.out": STEPS, "dmesg": f"[ 12.500000] {XID}\n"})
    report = commsan.diagnose(logs)
    assert (report.root_cause.certainty, report.action) == ("possible", "unknown")
    assert "logs/dmesg lies beside several jobs' logs" in gaps(report)


def test_the_kernels_log_goes_to_the_job_of_its_last_error(logs):
    kernel = f"[Mon Jan  5 10:04:00 2026] {XID}\n[Fri Jan  9 10:00:00 2026] eth0: link up\n"
    files = {"slurm-100.out": run(0), "slurm-900.out": run(5000), "gpu1.txt": kernel}
    assert grouped(logs, files) == [["slurm-900.out"], ["gpu1.txt", "slurm-100.out"]]


def test_each_takes_apart_folders_that_hold_only_dumps(logs):
    for name in ("run1", "run2"):
        shutil.copytree(DUMPS, logs / name)
    assert sorted(path for path, _ in each(logs)) == ["logs/run1", "logs/run2"]


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.sampled_from(["slurm-{id}-{node}.out", "{id}/node{node}.log", "run_{id}/rank{node}.log"]),
    st.lists(st.integers(10_000, 99_999), min_size=1, max_size=5, unique=True),
    st.integers(1, 4),
)
def test_any_folder_of_jobs_comes_apart_newest_first(tmp_path_factory, form, ids, nodes):
    jobs = [
        {form.format(id=number, node=node): run(order * 20, BUG, node) for node in range(nodes)}
        for order, number in enumerate(ids)
    ]
    files = {name: text for job in jobs for name, text in job.items()}
    assert grouped(tmp_path_factory.mktemp("jobs"), files) == [sorted(job) for job in jobs[::-1]]


def test_a_recording_goes_to_the_job_that_ran_at_its_time(logs):
    logs.mkdir()
    recording = shutil.copy(ROOT / "tests/compatibility/recording-0.1.0.tar.gz", logs / "kept.tgz")
    cause = commsan.diagnose(recording).root_cause.cause
    start = time_of(recording)
    write(logs, {"slurm-100.out": run(-1, start=start), "slurm-900.out": run(5000, start=start)})
    assert each(logs) == [("logs/slurm-900.out", None), ("logs/slurm-100.out", cause)]


def test_an_empty_log_is_a_gap_and_no_job(logs):
    write(logs, {"slurm-100.out": run(0, OOM), "slurm-900.out": ""})
    assert gaps(commsan.diagnose(logs)) == "logs/slurm-900.out is empty "
