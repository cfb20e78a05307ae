"""JSON as it is written, published and read back."""

import json
import runpy
from pathlib import Path

import jsonschema
import pytest
from sample_reports import comparison, pipeline, probed, slowed

from commsan import InputError, load_report, render_report
from commsan.model.finding import Gap
from commsan.model.report import Report

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_text())
FIRST_RELEASE = {
    "schema": 1,
    "findings": [
        {
            "cause": "p2p.dtype-mismatch",
            "severity": "error",
            "certainty": "proven",
            "summary": "rank 0 sends int64",
            "sites": [{"rank": 0, "file": "train.py", "line": 26, "function": "main"}],
        }
    ],
    "groups": [],
    "gaps": [{"summary": "left no dump", "ranks": [3]}],
}


def stored(folder, text, encoding="utf-8"):
    (folder / "report.json").write_text(text, encoding)
    return folder / "report.json"


@pytest.mark.parametrize("name", ["causes.md", "report.schema.json", "summary.schema.json"])
def test_generated_docs_are_current(name):
    render = runpy.run_path(str(ROOT / "tools" / "generate_docs.py"))["PAGES"][name]
    current = (ROOT / "docs" / name).read_text("utf-8") == render()
    assert current, "run `python tools/generate_docs.py`"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("report", [Report(), pipeline(), comparison(), probed(), slowed()])
def test_a_report_fits_the_schema_and_reads_back(tmp_path, report, encoding):
    text = render_report(report, "json")
    jsonschema.validate(json.loads(text), SCHEMA)
    assert load_report(stored(tmp_path, text, encoding)) == report == load_report(tmp_path)


def test_the_schema_is_open_to_new_fields_but_not_to_wrong_ones():
    (finding,) = FIRST_RELEASE["findings"]
    jsonschema.validate({**FIRST_RELEASE, "new": 1, "findings": [{**finding, "new": 1}]}, SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**FIRST_RELEASE, "findings": [{**finding, "ranks": "0"}]}, SCHEMA)


def test_a_later_release_loses_only_what_cannot_be_read(tmp_path):
    later = {**FIRST_RELEASE, "schema": 2, "new": 1, "ranks": [{"ranks": [0], "role": "new"}]}
    report = load_report(stored(tmp_path, json.dumps(later)))
    assert report.root_cause.sites[0].line == 26
    assert report.gaps[0] == Gap(summary="left no dump", ranks=(3,))
    assert "has a 'ranks' that this release cannot read" in report.gaps[1].summary


def test_odd_characters_are_escaped():
    text = render_report(Report(scope="caf\udce9.log \x9b2J [\n1,\n2]"), "json")
    assert text.replace("\n", "").isprintable()
    assert json.loads(text)["scope"] == "caf\\udce9.log \x9b2J [\n1,\n2]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('{"schema": 1, "findings": [', "is not valid JSON"),
        pytest.param("[" * 100_000, "is not valid JSON", id="nested"),
        ('{"entries": []}', "is not a commsan report"),
        ('{"schema": 9, "findings": [{}]}', "cannot read its findings.*a newer commsan"),
    ],
)
def test_what_is_no_report_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=f"report.json: {message}"):
        load_report(stored(tmp_path, text))


def test_a_folder_without_a_report(tmp_path):
    with pytest.raises(InputError, match=r"report\.json: no such file"):
        load_report(tmp_path)
