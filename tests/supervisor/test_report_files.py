"""A report that could not be written says so, and no earlier one passes for it."""

import re
from pathlib import Path

import pytest
from jobs import COMMSAN
from supervised import commsan_with, python

import commsan

FAILING = python("raise ValueError('bad')")
# Permissions do not bind root, whom CI may run as.
REFUSING = """
import errno, re, sys
def refuse(event, arguments):
    if event in {events} and any(re.search({pattern!r}, str(path)) for path in arguments[:2]):
        raise OSError(errno.EPERM, "Operation not permitted")
sys.addaudithook(refuse)
"""


def kept_report(outcome):
    return commsan.load_report(re.search(r"the report is in (.+);", outcome.stderr)[1])


@pytest.fixture
def earlier(stage):
    (stage.folder / "out").mkdir()
    (stage.folder / "out/report.json").write_text("earlier")
    return stage.folder / "out/report.json"


def test_the_file_and_the_cause_are_named_and_so_is_the_copy(stage):
    (stage.folder / "out/report.json").mkdir(parents=True)
    outcome = stage.run(FAILING)
    assert outcome.status == 1 and "the report and the recordings are in" not in outcome.stderr
    assert f"commsan: {outcome.out}/report.json cannot be written (Is a dir" in outcome.stderr
    report = kept_report(outcome)
    assert report.root_cause and report.gaps[0].file == f"{outcome.out}/report.json"


def test_an_earlier_report_is_removed_and_this_one_goes_elsewhere(stage, earlier):
    refusing = REFUSING.format(events=["os.rename"], pattern=r"/out/(.*/)?report\.\w+$")
    outcome = stage.run(FAILING, commsan=commsan_with(refusing))
    assert not earlier.exists() and kept_report(outcome).root_cause


@pytest.mark.parametrize(
    ("prelude", "warning"),
    [
        (
            REFUSING.format(events=["os.rename", "os.remove"], pattern=r"/out/report\.json$"),
            "(Operation not permitted), and still holds an earlier report",
        ),
        (
            REFUSING.format(events=["os.mkdir"], pattern="/out/."),
            "the report.json there may be an earlier run's",
        ),
        (
            "import commsan.supervisor.nodes.leader as b; b.Leader.close = lambda *_: 1 / 0",
            "one that is there may be an earlier run's",
        ),
    ],
    ids=["file", "folder", "bug"],
)
def test_an_earlier_report_that_stays_is_pointed_out(stage, earlier, prelude, warning):
    outcome = stage.run(FAILING, commsan=commsan_with(prelude))
    assert earlier.read_text() == "earlier" and warning in outcome.stderr


def test_a_full_disk_behind_stdout_is_named(stage):
    with Path("/dev/full").open("wb") as full:
        outcome = stage.start_bare([*COMMSAN, "check"], stdout=full).finish()
    assert outcome.status == 2
    assert outcome.stderr == "commsan: cannot write the report: No space left on device\n"
