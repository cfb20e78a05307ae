"""What earlier releases stored still opens, and what they offered still exists.

The files beside this one were written by the release that their names give. Never regenerate
them: add new ones.
"""

import json
from pathlib import Path

import msgspec
import pytest
from surface import public_surface

import commsan

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("surface-*.txt")), ids=lambda path: path.name)
def test_nothing_public_has_gone(path):
    assert set(path.read_text().splitlines()) - set(public_surface()) == set()


def test_a_recording_in_format_1_gives_its_verdict():
    root = commsan.diagnose(HERE / "recording-0.1.0.tar.gz").root_cause

    assert (root.cause, root.ranks, root.certainty) == ("collective.arg-mismatch", (1,), "proven")
    assert (root.sites[0].file, root.sites[0].line) == ("/job/train.py", 18)


def test_a_recording_that_names_no_recorder_was_made_in_python():
    report = commsan.diagnose(HERE / "recording-0.1.0.tar.gz")

    assert (report.recorder, report.recorder_reason) == ("python", "")
    assert commsan.load_report(HERE / "report-0.1.0.json").recorder is None


def test_a_recording_with_steps_and_hashes_of_weights_gives_its_verdict():
    root = commsan.diagnose(HERE / "recording-0.1.0-training.tar.gz").root_cause

    assert (root.cause, root.ranks, root.step) == ("replica.diverged", (1,), 3)
    assert "learning rates differ" in root.summary
    assert (root.sites[0].file, root.sites[0].line) == ("/job/train.py", 14)


def test_a_recording_of_direct_calls_to_nccl_gives_its_verdict():
    report = commsan.diagnose(HERE / "recording-0.1.0-nccl.tar.gz")
    root = report.root_cause

    assert (root.cause, root.ranks, root.certainty) == ("collective.shape-mismatch", (0,), "proven")
    assert (root.sites[0].file, root.sites[0].line) == ("/job/train.py", 7)
    assert [(group.ranks, group.ops) for group in report.groups] == [((0, 1, 2), 5), ((2, 1, 0), 4)]


def test_a_recording_with_times_gives_its_causes_of_slowness():
    report = commsan.diagnose(HERE / "recording-0.1.0-slow.tar.gz")

    causes = [(each.slowness.kind, each.ranks, each.sites[0].line) for each in report.findings]
    assert causes == [("rank", (1,), 14), ("pause", (0,), 19)]
    assert report.timing.step == 45 and report.timing.ranks[1].transfer_s < 0.1


def test_a_recording_of_a_dry_run_gives_its_coverage_and_its_gap():
    report = commsan.diagnose(HERE / "recording-0.1.0-dry-run.tar.gz")
    covered = report.dry_run

    assert report.is_incomplete and "fused_kernels is not installed" in covered.gap.summary
    assert (covered.ending, covered.ranks, covered.steps) == ("cut-short", 2, 2)
    assert (covered.sites[0].file, covered.sites[0].line) == ("/opt/job/train.py", 18)


@pytest.mark.parametrize("path", sorted(HERE.glob("report-*.json")), ids=lambda path: path.name)
def test_a_report_of_schema_1_opens_whole(path):
    def holds(opened, stored):
        if isinstance(stored, dict):
            return all(holds(opened[key], value) for key, value in stored.items())
        if isinstance(stored, list):
            return len(opened) == len(stored) and all(map(holds, opened, stored))
        return opened == stored

    assert holds(msgspec.to_builtins(commsan.load_report(path)), json.loads(path.read_text()))
