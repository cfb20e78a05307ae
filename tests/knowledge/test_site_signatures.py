"""A site's own signatures, from `[[signature]]` in commsan.toml."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from click.testing import CliRunner
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import commsan
from commsan.analysis.probe.failures import cause_of, fix_for
from commsan.cli import main
from commsan.knowledge.causes.catalogue import CAUSES
from commsan.knowledge.signatures.classifier import use_site_signatures
from commsan.knowledge.signatures.site_patterns import TimedPattern, required_literals
from commsan.model.log_signature import SYMPTOMS, Role
from commsan.model.probe import Outcome, ProbeFailure, StepResult
from commsan.readers.config import use_config

MANUAL = (Path(__file__).parents[2] / "docs/signatures.md").read_text()
SITE = re.search(r"(?s)```toml\n(.*?)```", MANUAL)[1]
LINE = "fabricd: link mlx5_3 on gpu17 is down"
SUMMARY = "gpu17 lost its link mlx5_3"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    use_site_signatures(())


def entry(**fields):
    fields = {"cause": "host.limits"} | fields
    rows = (f"{key} = {json.dumps(value)}\n" for key, value in fields.items() if value is not None)
    return "[[signature]]\n" + "".join(rows)


def diagnosed(config, log):
    Path("commsan.toml").write_text(config)
    Path("job.log").write_text(f"{log}\n")
    return commsan.diagnose("job.log")


def test_the_example_in_the_manual():
    report = diagnosed(SITE, f"telemetry: CUDA error: out of memory\n[rank3]: {LINE}")
    (root,) = report.findings
    assert (root.cause, root.summary, root.ranks) == ("network.rdma", SUMMARY, (3,))
    assert root.fix == ("Resubmit without gpu17, and open a ticket for port mlx5_3.",)
    assert (report.action, report.exclude) == ("exclude", ("gpu17",))


@pytest.mark.parametrize("flags", [(), ("--each",)])
def test_config_flag_replaces_the_nearest_file(flags):
    diagnosed(entry(literals=["fabricd"]), LINE)
    Path("site.toml").write_text(SITE)
    result = CliRunner().invoke(main, ["diagnose", "--config", "site.toml", *flags, "job.log"])
    assert "network.rdma" in result.output and "host.limits" not in result.output


def test_each_call_uses_its_own_config():
    diagnosed("", LINE)
    Path("rdma.toml").write_text(SITE)
    Path("limits.toml").write_text(entry(literals="fabricd"))
    configs = ("rdma.toml", "limits.toml", None, "rdma.toml")
    reports = [commsan.diagnose("job.log", config=config) for config in configs]
    causes = [[finding.cause for finding in report.findings] for report in reports]
    assert causes == [["network.rdma"], ["host.limits"], [], ["network.rdma"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    diagnosed("", LINE)
    Path("commsan.toml").write_text(SITE, encoding, newline="\r\n")
    assert commsan.diagnose("job.log").root_cause.summary == SUMMARY


def test_signatures_do_not_outlast_their_file():
    assert diagnosed(SITE, LINE).root_cause
    Path("commsan.toml").unlink()
    assert commsan.diagnose("job.log").findings == ()


def test_site_wins_on_the_same_line_even_with_a_catch_all():
    config = entry(literals="memory", broad=True)
    report = diagnosed(config, "torch.OutOfMemoryError: CUDA out of memory.")
    assert report.root_cause.cause == "host.limits"
    assert report.root_cause.fix == CAUSES["host.limits"].fix


def test_a_harmless_literal_hides_neither_a_signature_nor_a_traceback():
    config = entry(role="harmless", cause=None, literals=["acme quota", "Traceback (most"])
    config += entry(literals=["quota gone"])
    opening = "starting\n" * 20
    assert diagnosed(config, f"{opening}acme quota gone").findings == ()
    config = config.replace('"harmless"', '"harmless"\npattern = "ok$"')
    assert diagnosed(config, f"{opening}acme quota gone").root_cause.cause == "host.limits"
    traceback = "Traceback (most recent call last):\n    x = y\nKeyError: 'label'"
    assert diagnosed(config, opening + traceback).root_cause.cause == "process.exception"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("code {code} on rank {rank}", "code E7 on rank seven"),
        ('send {"a": {"b": 1}} or {}', 'send {"a": {"b": 1}} or {}'),
        ("run awk '{print $1}' ${JOB} {{job}}", "run awk '{print $1}' ${JOB} {job}"),
        ("{who.__class__} {0} {code:>9}", "{who.__class__} {0} {code:>9}"),
        ("{who} failed", "a process failed"),
    ],
)
def test_braces(written, shown):
    config = entry(pattern=r"acme (?P<code>\w+) (?P<rank>\w+)", summary=written, fix=written)
    root = diagnosed(config, "acme E7 seven").root_cause
    assert (root.summary, root.fix, root.ranks) == (shown, (shown,), ())


def test_groups_that_place_a_line():
    config = entry(pattern=r"acme (?P<culprits>[\d, ]+) late", summary="{culprits} came late")
    root = diagnosed(config, "acme 1, 2 late").root_cause
    assert (root.summary, root.ranks) == ("ranks 1-2 came late", (1, 2))
    assert diagnosed(entry(pattern=r"acme (?P<rank>\d+)"), "acme 5").root_cause.ranks == (5,)


@pytest.mark.parametrize("role", get_args(Role))
def test_no_cause_and_no_group_name_breaks_the_analysis(role):
    names = "rank pid culprits seq op group group_rank code first signal enqueued inputs own type"
    pattern = "".join(f" (?P<{name}>\\S+)" for name in names.split())
    log = "[rank0]: acme" + " ALLREDUCE" * len(names.split()) + "\n"
    for cause in CAUSES if role == "cause" else (*SYMPTOMS, "network.rdma", "p2p.unmatched"):
        report = diagnosed(entry(cause=cause, role=role, pattern=f"acme{pattern}"), log * 2)
        is_silent = role in ("harmless", "suspect")
        assert [finding.cause for finding in report.findings] == ([] if is_silent else [cause])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cause": "network.rmda"}, "cause: no cause is called .* did you mean network.rdma"),
        ({"cause": None}, "cause: is missing"),
        ({"role": "error"}, "role: is 'error'; it must be one of cause, link"),
        ({"action": ["retry"]}, "action: is .* it must be one of"),
        ({"patern": "x"}, "patern: is not a field; did you mean pattern"),
        ({"literals": None, "pattern": "(?i)LINK"}, "literals: are missing, .* ignores case"),
        ({"regex": "x"}, "regex: is not a field; the fields are .*pattern"),
        ({"from_site": False}, "from_site: is not a field"),
        ({"final": "yes"}, "final: Expected `bool`"),
        ({"explains": ["timeout"]}, "explains: no cause is called"),
        ({"literals": None}, "literals: are missing;"),
        ({"literals": None, "pattern": "(?i)acme"}, "literals: .*the pattern has no fixed text"),
        ({"literals": [""]}, "literals: '' must be some text"),
        ({"literals": ["a\nb"]}, "literals: .* single line"),
        ({"pattern": "(x"}, r"pattern: is not a regular expression: missing \)"),
        ({"within": "*"}, "within: is not a regular expression"),
        ({"pattern": "\bx"}, "pattern: holds a backspace"),
        ({"pattern": "[[:digit:]]"}, "pattern: has a POSIX class"),
        ({"pattern": "((a{999}){999}){999}"}, "pattern: repeats more than"),
        ({"pattern": "(" * 40 + "a" + ")+" * 40}, "pattern: repeats more than"),
        ({"pattern": "(" * 5000 + ")" * 5000}, "pattern: is not a regular expression"),
        ({"summary": "{host} fell"}, "summary: {host} is no named group .*{{host}}"),
        ({"example": "other"}, "example: holds none of the literals"),
        ({"pattern": "acme 1", "example": "acme 2"}, "example: does not match the pattern"),
        ({"pattern": "(a|aa)+$", "example": f"acme {'a' * 99}!"}, "pattern: takes too long"),
    ],
)
def test_a_bad_entry_gets_its_file_its_field_and_the_reason(fields, message):
    with pytest.raises(commsan.InputError, match=f"commsan.toml: signature 2: {message}"):
        diagnosed(entry(literals=["x"]) + entry(**{"literals": ["acme"]} | fields), LINE)


def test_a_pattern_that_backtracks_for_ever_loses_only_its_own_lines():
    config = entry(pattern="acme (a|aa)+$")
    endless = f"acme {'a' * 99}!\n"
    report = diagnosed(config, endless * 5000 + "CUDA out of memory")
    assert report.root_cause.cause == "process.device-oom"
    assert "'acme (a|aa)+$' took too long" in report.gaps[0].summary


PIECES = st.sampled_from([*"abab()|?*+.^$", "(?:", "(?i:", "(?=", "(?!", "[ab]", "{2}", "{0,2}"])


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(PIECES, max_size=6).map("".join), st.lists(st.text("abAB", max_size=6)))
def test_a_timed_pattern_agrees_with_re_and_each_match_holds_a_literal(pattern, texts):
    try:
        timed = TimedPattern(pattern)
    except ValueError:
        assume(False)
    literals = required_literals(pattern)
    for text in texts:
        found = re.search(pattern, text)
        assert (timed.search(text) is not None) == bool(found)
        assert not found or not literals or any(literal in text for literal in literals)


def test_probe():
    Path("site.toml").write_text(SITE)
    use_config("site.toml")
    trial = StepResult("pair", (Outcome(0, (), ProbeFailure("error", "sending", LINE)),))
    assert cause_of(trial) == "network.rdma"
    assert "port mlx5_3" in fix_for("network.rdma", trial)[0]


JOB = f"""
import sys, torch.distributed as dist
if sys.argv[1] == "attach":
    import commsan
    commsan.attach()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
if sys.argv[1] == "print":
    sys.exit({LINE!r})
raise RuntimeError({LINE!r})
"""


@pytest.mark.parametrize("how", ["print", "raise"])
def test_run(how):
    Path("site.toml").write_text(SITE)
    report = commsan.run([sys.executable, "-c", JOB, how], config="site.toml")
    assert (report.root_cause.cause, report.root_cause.summary) == ("network.rdma", SUMMARY)


@pytest.mark.parametrize(("config", "said"), [(SITE, SUMMARY), (entry(), "literals: are missing")])
def test_attach_uses_a_good_file_and_survives_a_bad_one(config, said):
    Path("commsan.toml").write_text(config)
    done = subprocess.run([sys.executable, "-c", JOB, "attach"], capture_output=True, text=True)
    assert f"RuntimeError: {LINE}" in done.stderr
    assert said in done.stderr


def test_site_wins_on_a_launchers_exit_line_too():
    line = "failed (exitcode: 42) local_rank: 0 (pid: 71) of binary: python"
    assert diagnosed(entry(literals="exitcode: 42)"), line).root_cause.cause == "host.limits"


def test_pytest_plugin():
    Path("commsan.toml").write_text(SITE)
    Path("job.py").write_text(JOB)
    Path("test_job.py").write_text(
        "import subprocess, sys\n"
        "def test_job():\n"
        "    subprocess.run([sys.executable, 'job.py', 'raise'])\n"
    )
    command = [sys.executable, "-m", "pytest", "--commsan", "test_job.py"]
    assert SUMMARY in subprocess.run(command, capture_output=True, text=True).stdout


def test_a_pattern_in_double_quotes_is_told_to_use_single_ones():
    with pytest.raises(commsan.InputError, match=r"commsan\.toml: .* 'single quotes'"):
        diagnosed('[[signature]]\ncause = "network.rdma"\npattern = "link \\S+"\n', LINE)
