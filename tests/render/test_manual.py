"""The examples in docs/reports.md and docs/explain.md."""

import re
from pathlib import Path

from click.testing import CliRunner
from sample_reports import pipeline

from commsan import render_report
from commsan.cli import main
from commsan.readers.config import load_config

ROOT = Path(__file__).parents[2]
EXAMPLES = dict(re.findall(r"(?s)```(\w+)\n(.*?)\n```", (ROOT / "docs/reports.md").read_text()))


def test_the_config_example_loads(tmp_path):
    (tmp_path / "commsan.toml").write_text(EXAMPLES["toml"])
    causes = [rule.cause for rule in load_config(tmp_path / "commsan.toml").suppressions]
    assert causes == ["async.unwaited"]


def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("report.json").write_text(render_report(pipeline(), "json"))
    exec(EXAMPLES["python"], {})
    assert "host: host-1" in capsys.readouterr().out


def test_the_explain_examples_run():
    commands = re.findall(r"`commsan (explain.*?)`", (ROOT / "docs/explain.md").read_text())
    assert [CliRunner().invoke(main, command).exit_code for command in commands] == [0, 0]


def test_a_failed_job_becomes_a_page(tmp_path):
    (tmp_path / "job.log").write_text("[rank3]: torch.OutOfMemoryError: CUDA out of memory.\n")
    arguments = ["diagnose", str(tmp_path), "--format", "html"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert result.stdout.startswith("<!doctype html>")
    assert "process.device-oom" in result.stdout
