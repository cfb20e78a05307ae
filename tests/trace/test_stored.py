"""Earlier releases' recordings, the file that is written, and the command line."""

import json
import os
import tarfile
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner
from traces import Opened, names

import commsan
from commsan.api import trace as api
from commsan.cli.group import main

STORED = Path(__file__).parents[1] / "compatibility"
PLAIN, TRAINING, NCCL = (STORED / f"recording-0.1.0{n}.tar.gz" for n in ("", "-training", "-nccl"))


def traced(paths, folder, **options):
    report = commsan.trace(paths, folder / "trace.json", **options)
    gaps = {gap.summary: gap.ranks for gap in report.gaps}
    return Opened((folder / "trace.json").read_bytes()), gaps


def cli(*words):
    return CliRunner().invoke(main, ["trace", *map(str, words)])


def test_steps_that_were_not_timed_end_with_their_last_call(tmp_path):
    trace, gaps = traced(TRAINING, tmp_path, steps="2-3", ranks=1)

    assert names(trace.of("step")) == ["step 2", "step 3"]
    assert list(trace.names) == [1]
    assert abs(trace.of("step")[-1]["end"] - trace.of("call")[-1]["end"]) <= 1
    assert [ranks for text, ranks in gaps.items() if "a release without times" in text] == [(1,)]


def test_direct_calls_of_a_process_without_torch_are_drawn_once(tmp_path):
    trace, gaps = traced(NCCL, tmp_path)

    assert [len(trace.of("call", rank, backend="libnccl")) for rank in range(3)] == [9, 9, 9]
    assert "/job/train.py:7" in {each["args"]["source"] for each in trace.of("call")}
    assert any("the times are the host's" in text for text in gaps)


@pytest.mark.parametrize(
    ("path", "options", "reason"),
    [
        (TRAINING, {"steps": "50-60"}, "of steps 50-60: the recording has steps 1-6$"),
        (TRAINING, {"ranks": "8"}, "of rank 8: the recording has ranks 0-2$"),
        (PLAIN, {"steps": 1}, "of step 1: the recording has no steps"),
        (Path(__file__), {}, "no recording found"),
    ],
)
def test_a_range_that_selects_nothing_leaves_the_file_alone(path, options, reason, tmp_path):
    (tmp_path / "trace.json").write_text("earlier")

    with pytest.raises(commsan.InputError, match=reason):
        traced(path, tmp_path, **options)

    assert (tmp_path / "trace.json").read_text() == "earlier"


def test_a_range_that_goes_too_far_is_named_and_an_open_one_is_not(tmp_path):
    _, gaps = traced(TRAINING, tmp_path, steps="5-9", ranks="2-3")
    _, open_gaps = traced(TRAINING, tmp_path, steps="5-", ranks="2-")

    assert gaps.keys() - open_gaps == {"got only as far as step 6", "the job has no rank above 2"}


def test_a_damaged_segment_costs_only_its_rank(tmp_path):
    with tarfile.open(TRAINING) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / "in" / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / member.name).write_bytes(archive.extractfile(member).read())
    damaged = min(tmp_path.rglob("*.segment"))
    damaged.write_bytes(b"something else" * 100)

    trace, gaps = traced(tmp_path / "in", tmp_path)

    (rank,) = gaps["had no segment that could be read"]
    assert set(trace.names) == {0, 1, 2} - {rank}


def test_a_failed_write_leaves_the_earlier_file_and_no_other(tmp_path, monkeypatch):
    def fills_the_disk(trace, clean):
        yield b"{"
        raise OSError(28, "No space left on device")

    (tmp_path / "trace.json").write_text("earlier")
    monkeypatch.setattr(api, "render_trace", fills_the_disk)

    with pytest.raises(commsan.InputError, match=r"trace\.json: cannot be written: No space"):
        traced(PLAIN, tmp_path)

    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [
        ("trace.json", "earlier")
    ]


def test_a_link_and_a_pipe_are_written_through(tmp_path):
    link, pipe, piped = tmp_path / "link", tmp_path / "pipe", []
    link.symlink_to("trace.json")
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: piped.append(pipe.read_bytes()), daemon=True)
    reader.start()

    commsan.trace(PLAIN, link)
    commsan.trace(PLAIN, pipe)
    reader.join()

    assert link.is_symlink() and pipe.is_fifo()
    assert piped == [(tmp_path / "trace.json").read_bytes()]


def test_the_command_compresses_and_reports(tmp_path):
    out = tmp_path / "trace.json.gz"

    text = cli(TRAINING, "-o", out, "--steps", "2-3", "--ranks", "0,2")
    report = json.loads(cli(TRAINING, "-o", tmp_path / "all.json", "--format", "json").stdout)

    assert text.exit_code == 0  # although this run has an error
    assert text.stdout.startswith("trace written") and "ranks 0, 2; steps 2-3" in text.stdout
    assert out.read_bytes()[:2] == b"\x1f\x8b"
    assert list(Opened(out.read_bytes()).names) == [0, 2]
    assert (report["command"], report["scope"]) == ("trace", "ranks 0-2; steps 1-6; 36 calls")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["-o", "trace.json", "--steps", "9-1"], "'9-1' ends before it begins"),
        (["-o", "missing/trace.json"], "its folder does not exist"),
        (["-o", "."], "is not the name of a file"),
        (["-o", "-"], "is not the name of a file"),
        (["-o", "./in.tar.gz"], "is the recording itself"),
    ],
)
def test_mistakes_exit_with_2_and_write_nothing(words, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.tar.gz").write_bytes(PLAIN.read_bytes())

    result = cli("in.tar.gz", *words)

    assert result.exit_code == 2 and reason in result.stderr
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [PLAIN.read_bytes()]
