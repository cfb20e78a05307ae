import pytest
from msgspec.structs import replace
from sample_reports import MISMATCH, SEND, pipeline

from commsan import InputError, render_report
from commsan.analysis.verdict.suppressions import suppress
from commsan.model.suppression import Suppression
from commsan.readers.config import load_config

FINDING = replace(MISMATCH, sites=(replace(SEND, file="/opt/megatron/core/schedules.py"),))
REPORT = replace(pipeline(), findings=(FINDING,))
RULE = '[[suppress]]\ncause = "p2p.*"\nreason = "déjà vu"\n'


@pytest.mark.parametrize(
    ("fields", "matches"),
    [
        ({}, True),
        ({"cause": "p2p.size-mismatch"}, False),
        ({"file": "core/schedules.py"}, True),
        ({"file": "./schedules.py", "line": 26}, True),
        ({"file": "/opt/megatron/core/schedules.py"}, True),
        ({"file": "megatron/*"}, True),
        ({"file": "ules.py"}, False),
        ({"file": "schedules.py", "line": 27}, False),
        ({"function": "main"}, True),
        ({"file": "schedules.py", "function": "other"}, False),
    ],
)
def test_matching(fields, matches):
    rule = Suppression(**{"cause": "p2p.*", "reason": "known", **fields})
    assert (suppress(REPORT, [rule]).root_cause is None) == matches


def test_a_suppressed_finding_stays_as_a_note_with_its_reason():
    report = suppress(REPORT, [Suppression(cause="p2p.*", reason="fixed upstream")])
    assert report.findings == (replace(FINDING, severity="note", suppressed="fixed upstream"),)
    assert report.action == "unknown"
    for format in "text", "markdown", "html":
        assert "1 suppressed finding" in render_report(report, format)
        assert "fixed upstream" in render_report(report, format)


def test_the_next_error_sets_the_action():
    preempted = replace(MISMATCH, cause="process.terminated")
    rules = [Suppression(cause="p2p.*", reason="known")]
    report = suppress(replace(REPORT, findings=(FINDING, preempted)), rules)
    assert (report.findings[0], report.action) == (preempted, "retry")
    assert suppress(report, rules) == report


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "commsan.toml"
    path.write_text(RULE + 'file = "train.py:26"\n', encoding, newline="\r\n")
    expected = Suppression(cause="p2p.*", reason="déjà vu", file="train.py", line=26)
    assert load_config(path).suppressions == (expected,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[suppress]]\ncause = "p2p.*"', "suppression 1 needs a reason"),
        (RULE + RULE.replace("déjà vu", " "), "suppression 2 needs a reason"),
        (RULE.replace("p2p.*", "async.unwated"), "did you mean async.unwaited"),
        (RULE + 'path = "a.py"', "unknown field `path`"),
        (RULE + "line = 3", "has a line but no file"),
        (RULE.replace("[[suppress]]", "[suppress]"), "two brackets"),
        (RULE.replace("suppress", "supress"), "unknown key 'supress'"),
        (RULE + "file = train.py", "line 4"),
        pytest.param("#" * 2**21, "limit of 1 MiB", id="huge"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, text, message):
    path = tmp_path / "commsan.toml"
    path.write_text(text, "utf-8")
    with pytest.raises(InputError, match=f"commsan.toml: .*{message}"):
        load_config(path)
