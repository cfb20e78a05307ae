"""The shared options, through a real process that prints a stored report."""

import json
import os
import pty
import subprocess
import sys

import pytest
from msgspec.structs import replace
from sample_reports import MISMATCH, pipeline

from commsan import render_report
from commsan.render.formats import FORMATS

PROGRAM = """
import click, commsan
from commsan.cli.group import Commands
from commsan.cli.output import prints_report

class Group(Commands):
    def get_command(self, ctx, name):
        return click.command()(prints_report(lambda: commsan.load_report(name)))

Group()()
"""
SUPPRESSION = '[[suppress]]\ncause = "p2p.*"\nreason = "known"\n'


@pytest.fixture
def show(tmp_path):
    stored = tmp_path / "report.json"
    finding = replace(MISMATCH, summary="naïve → ranks disagree", hosts=("node000",))
    stored.write_text(render_report(replace(pipeline(), findings=(finding,)), "json"), "utf-8")

    def run(*options, stdout=subprocess.PIPE, cwd=tmp_path, **variables):
        return subprocess.run(
            [sys.executable, "-c", PROGRAM, str(stored), *options],
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env={**os.environ, "NO_COLOR": "", "TERM": "xterm", **variables},
        )

    return run


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal_unless_refused(show, no_color, coloured):
    ours, theirs = pty.openpty()
    show(stdout=theirs, NO_COLOR=no_color)
    assert (b"\x1b[" in os.read(ours, 4096)) == coloured
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_redacts_and_survives_an_ascii_pipe(show, format):
    done = show("--format", format, "--redact", PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (1, b"")
    assert (rb"na\xefve" if format == "text" else "naïve →".encode()) in done.stdout
    assert b"host-1" in done.stdout
    assert b"node000" not in done.stdout
    assert b"\x1b" not in done.stdout


def test_a_closed_pipe_keeps_the_exit_status(show, tmp_path):
    (tmp_path / "commsan.toml").write_text(SUPPRESSION)
    reader, writer = os.pipe()
    os.close(reader)
    done = show(stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_clear_line(show):
    with open("/dev/full", "wb") as full:
        done = show(stdout=full)
    assert done.returncode == 2
    assert done.stderr == b"commsan: cannot write the report: No space left on device\n"


def test_the_config_is_found_in_a_parent_folder(show, tmp_path):
    (tmp_path / "commsan.toml").write_text(SUPPRESSION)
    (tmp_path / "a" / "b").mkdir(parents=True)
    done = show("--format", "json", cwd=tmp_path / "a" / "b")
    assert done.returncode == 0
    assert json.loads(done.stdout)["findings"][0]["suppressed"] == "known"


def test_a_named_config_wins_and_must_exist(show, tmp_path):
    (tmp_path / "commsan.toml").write_text(SUPPRESSION)
    (tmp_path / "strict.toml").write_text("")
    assert show("--config", "strict.toml").returncode == 1
    done = show("--config", "absent.toml")
    assert (done.returncode, done.stderr) == (
        2,
        b"commsan: absent.toml: no such file or directory\n",
    )
