"""The command's options: --watch, -o and Prometheus's format."""

import json
import os
import pty
import signal
import subprocess

import pytest
from click.testing import CliRunner
from jobs import COMMSAN
from msgspec.structs import replace
from supervised import PATIENCE_S
from written_runs import ERROR, WrittenRun, ended, loading, rank, waiting

import commsan
from commsan.cli import main

RUNNING = [rank(number) for number in range(4)]


def status(*words):
    return CliRunner().invoke(main, ["status", *map(str, words)], catch_exceptions=False)


def metrics(text):
    """Return each sample by its name and the values of its labels, but for `dir`."""
    parser = pytest.importorskip("prometheus_client.parser")
    found = {}
    for family in parser.text_string_to_metric_families(text):
        assert (family.type, bool(family.documentation)) == ("gauge", True)
        for sample in family.samples:
            key = sample.name, *(value for name, value in sample.labels.items() if name != "dir")
            assert sample.timestamp is None and key not in found
            found[key] = sample.value
    return found


def test_the_exit_status_follows_the_findings_in_the_default_folder(clock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert status().exit_code == 2
    run = WrittenRun(tmp_path / "commsan-out", clock).with_ranks(RUNNING)
    assert status().exit_code == 0
    run.verdict(findings=(ERROR,))
    assert status().exit_code == 1
    assert json.loads(status("--format", "json").stdout)["progress"]["step"] == 40

    (tmp_path / "known.toml").write_text('[[suppress]]\ncause = "process.*"\nreason = "known"\n')
    assert status("--config", "known.toml").exit_code == 0


def test_watch_waits_for_a_job_prints_each_change_once_and_ends_with_it(clock, tmp_path):
    def job():
        yield
        run = WrittenRun(tmp_path / "out", clock)
        for _ in range(3):
            yield run.with_ranks(RUNNING)
        failure = [ended(n, calls=50) for n in range(4)]
        yield run.with_ranks(failure, is_finished=True, status=1)

    clock.every(2, job().__next__)

    result = status("--watch", tmp_path / "out")

    headlines = [line for line in result.stdout.splitlines() if line[:1] not in ("", " ", "n")]
    assert [line.partition(":")[0] for line in headlines] == [
        "waiting for a job",
        "running, after step 40",
        "failed with exit status 1 after step 50",
    ]
    assert "\x1b" not in result.stdout


def test_a_watched_file_is_replaced_and_never_rewritten(run, clock, tmp_path):
    file, held = tmp_path / "textfiles" / "job.prom", []
    file.parent.mkdir()
    run.with_ranks(RUNNING)

    def end():
        held.append(file.open())
        run.with_ranks([ended(n) for n in range(4)], is_finished=True, status=0)

    clock.every(2, end)
    result = status("--watch", "--format", "prometheus", "-o", file, run.out)

    with held[0] as before:
        assert 'phase="running"} 1\n' in before.read()
    assert 'phase="finished"} 1\n' in file.read_text()
    assert (result.exit_code, result.stdout, os.listdir(file.parent)) == (0, "", ["job.prom"])


def test_a_link_or_a_pipe_is_written_through(run, tmp_path):
    run.with_ranks(RUNNING)
    (tmp_path / "link").symlink_to("target")
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        for name in ("link", "pipe"):
            status("-o", tmp_path / name, run.out)
        assert pipe.read() == (tmp_path / "target").read_text() == status(run.out).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "no/such/file"], "no/such/file: cannot be written"),
        (["--interval", "0"], "--interval must be"),
        (["--interval", "nan"], "--interval must be"),
    ],
)
def test_bad_options_are_named(run, words, message):
    result = status(*words, run.with_ranks(RUNNING).out)
    assert result.exit_code == 2 and message in result.output


def test_metrics_of_a_stalled_job_do_not_grow_with_its_size(run):
    def of(size):
        run.with_ranks([(loading if n == 2 else waiting)(n, size, 90) for n in range(size)])
        run.verdict(findings=tuple(replace(ERROR, ranks=(n,)) for n in range(size)))
        return metrics(status("--format", "prometheus", run.out).stdout)

    small, large = of(4), of(256)

    assert small.keys() == large.keys()
    assert [key[1] for key, value in small.items() if key[0] == "commsan_phase" and value] == [
        "stalled"
    ]
    assert large["commsan_blocked_ranks",] == 255
    assert small["commsan_longest_wait_seconds",] == 90
    assert small["commsan_step",] == 40
    assert small["commsan_findings", "error"] == 4
    assert small["commsan_finding_info", "process.exception", "error"] == 1


def test_labels_are_escaped(clock, tmp_path):
    run = WrittenRun(tmp_path / 'a "b"\\', clock, 'x\n"y"\\n').with_ranks(RUNNING)
    text = commsan.render_report(commsan.status(run.out), "prometheus")

    assert metrics(text)["commsan_run_info", 'x\\n"y"\\n'] == 1


def read_until(descriptor, wanted):
    data = b""
    while wanted not in data:
        data += (more := os.read(descriptor, 4096))
        assert more, data
    return data


def test_a_terminal_is_redrawn_and_ctrl_c_ends_it_quietly(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMSAN, "status", "--watch", tmp_path / "out"]
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=subprocess.PIPE, env=env) as process:
        try:
            os.close(theirs)
            assert read_until(ours, b"waiting for a job").startswith(b"\x1b[H\x1b[J")
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=PATIENCE_S)[1], process.returncode) == (b"", 0)
        finally:
            process.kill()
            os.close(ours)


def test_watch_ends_when_nobody_reads(tmp_path):
    ours, theirs = os.pipe()
    os.close(ours)
    with open(theirs, "wb") as closed:
        command = [*COMMSAN, "status", "--watch", tmp_path / "out"]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, timeout=PATIENCE_S)
    assert (done.stderr, done.returncode) == (b"", 0)
