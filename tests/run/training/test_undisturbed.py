"""The checks on training leave alone a job that does unusual things."""

from pathlib import Path

from fault_suite import launch
from jobs import sanitize


def test_the_job_notices_nothing_and_no_part_stops(tmp_path):
    job = sanitize(launch(2, Path(__file__).with_name("ddp_undisturbed.py")), tmp_path)

    assert job.status == 0, job.stderr
    assert "searching: True" in job.stdout
    assert "stopped recording" not in str(job.report)
