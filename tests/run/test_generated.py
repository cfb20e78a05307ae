import json
import sys
from dataclasses import replace

import pytest
from generated import checking
from generated.patterns import PATTERNS
from generated.patterns.device import device_released_from_another_stream
from generated.patterns.later import by_timer
from generated.patterns.threads import all_receive_before_any_sends
from generated.programs import Step, generate, sample
from generated.source import source_of
from jobs import SUPPORT, Outcome, execute


def test_commsan_leaves_the_sample_alone(tmp_path):
    assert checking.check(sample(), tmp_path, at_once=8).problems == []


def test_a_seed_gives_the_same_program_in_another_process():
    command = [sys.executable, "-m", "generated", "0", "60", "--show"]
    shown = execute(command, SUPPORT, {"PYTHONHASHSEED": "random"})
    sources = [source_of(generate(seed)) for seed in range(60)]

    assert shown.stdout == "\n".join(sources), shown.stderr
    assert len({source.partition("def main")[2] for source in sources}) > 55


def test_the_sample_has_every_pattern_and_backend():
    programs = sample()

    assert {step.pattern for each in programs for step in each.steps} == set(PATTERNS)
    assert {each.backend for each in programs} == {"gloo", "nccl", "nccl2"}


@pytest.mark.parametrize(
    ("backend", "pattern", "arguments"),
    [
        ("gloo", all_receive_before_any_sends, {}),
        ("nccl2", device_released_from_another_stream, {"pair": [0, 1], "is_connected": False}),
    ],
    ids=["gloo", "nccl2"],
)
def test_a_real_deadlock_is_traced_to_its_seed(backend, pattern, arguments, tmp_path, monkeypatch):
    """Otherwise the sample might pass only because this launcher keeps anything from a proof."""
    step = Step(pattern, {"later": by_timer, "seconds": 4, **arguments}, True, True)
    healthy, broken = (replace(generate(seed, backend), size=2, steps=[step]) for seed in (1, 2))

    def without_the_timer(program):
        source = source_of(program)
        return source.replace("timer.start()", "pass") if program is broken else source

    monkeypatch.setattr(checking, "source_of", without_the_timer)
    job, live = checking.run_watched([healthy, broken], tmp_path / "job", at_once=2)
    expected = {healthy: checking.output_of(healthy, job), broken: []}
    [problem], cut_short = checking.judge([healthy, broken], expected, job, live)

    assert problem.name == broken.name
    assert "stopped: error[deadlock.cycle] (proven)" in problem.text
    assert broken in cut_short


def report_of(severity=None, cause="deadlock.cycle", gaps=()):
    site = {"file": "/jobs/seed1_gloo.py", "function": "main", "line": 1}
    finding = {"cause": cause, "severity": severity, "certainty": "likely", "summary": ""}
    return {"findings": [{**finding, "sites": [site]}] if severity else [], "gaps": gaps}


@pytest.mark.parametrize(
    ("change", "blamed"),
    [
        ({}, []),
        ({"final": report_of("warning", "process.slow")}, []),
        ({"final": report_of("warning")}, ["seed1_gloo"]),
        ({"live": [report_of("error")]}, ["seed1_gloo"]),
        ({"final": report_of(gaps=[{"summary": "", "remedy": "Report this as a bug."}])}, [""]),
        ({"stdout": "seed11_gloo rank 0 step 00ff\n"}, ["seed11_gloo"]),
        ({"status": 1}, [""]),
    ],
)
def test_each_kind_of_problem_is_noticed(change, blamed, tmp_path):
    run = {"final": report_of(), "live": [], "stdout": "", "status": 0, **change}
    programs = [generate(1, "gloo"), generate(11, "gloo")]
    (tmp_path / "report.json").write_text(json.dumps(run["final"]))
    job = Outcome(run["status"], run["stdout"], "", tmp_path)

    problems, _ = checking.judge(programs, {each: [] for each in programs}, job, run["live"])

    assert [problem.name for problem in problems] == blamed
