import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from commsan import diagnose

JOB = Path(__file__).with_name("gloo_job.py")
# That job's JSON dumps on torch 2.16.0, where the generic hook records Gloo.
HOOKED = Path(__file__).with_name("gloo_torch_2.16.tar.gz")
FAULTS = [
    ("missing", "collective.missing-rank", 1),
    ("dtype", "collective.dtype-mismatch", 2),
    ("cycle", "deadlock.cycle", 0),
]


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("gloo")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "2000"}
    subprocess.run([sys.executable, JOB, folder], env=env, check=True, timeout=200)
    return folder


@pytest.mark.parametrize("suffix", ["", ".json"])
def test_a_healthy_job(dumps, suffix):
    report = diagnose(dumps / f"healthy{suffix}")
    assert report.findings == ()
    assert [(group.ranks, group.ops) for group in report.groups] == [((0, 1, 2), 5), ((1, 2), 1)]
    assert report.timing is None
    assert "slowness" in report.gaps[-1].summary


@pytest.mark.parametrize(("scenario", "cause", "rank"), FAULTS)
def test_a_fault_is_found_with_its_line(dumps, scenario, cause, rank):
    for folder in (f"{scenario}.json", scenario):
        (finding,) = diagnose(dumps / folder).findings
        assert (finding.cause, finding.ranks) == (cause, (rank,))
    lines = JOB.read_text().splitlines()
    assert any(lines[site.line - 1].endswith("# fault") for site in finding.sites)


@pytest.mark.parametrize(("scenario", "cause", "rank"), [("healthy", None, None), *FAULTS])
def test_dumps_that_the_generic_hook_wrote(tmp_path, scenario, cause, rank):
    with tarfile.open(HOOKED) as archive:
        for name in ("rank_0", "rank_1", "rank_2"):
            (tmp_path / name).write_bytes(archive.extractfile(f"{scenario}.json/{name}").read())
    report = diagnose(tmp_path)
    assert [(f.cause, f.ranks) for f in report.findings] == ([(cause, (rank,))] if cause else [])
    assert not any("sends or receives" in gap.summary for gap in report.gaps)
