"""Logs, dumps and RAS reports of our own jobs on an H200, with torch 2.11 and NCCL 2.28.9."""

import tarfile
from pathlib import Path

import pytest

import commsan


def diagnose(name, folder):
    with tarfile.open(Path(__file__).parent / "h200.tar.gz") as archive:
        for member in archive:
            if member.name.startswith(name + "/"):
                (folder / Path(member.name).name).write_bytes(archive.extractfile(member).read())
    return commsan.diagnose(folder)


@pytest.mark.parametrize(
    ("name", "cause", "ranks"),
    [
        ("absent/dumps", "collective.missing-rank", (2,)),
        ("absent/log", "collective.missing-rank", (2,)),
        ("absent/ras-text", "collective.missing-rank", (2,)),
        ("absent/ras-json", "collective.missing-rank", (2,)),
        ("cycle/dumps", "deadlock.cycle", (0, 1)),
        ("operation/dumps", "collective.op-mismatch", (1,)),
        ("dtype/log", "p2p.dtype-mismatch", (0, 1)),
        ("memory/log", "process.device-oom", (1,)),
    ],
)
def test_a_fault_is_named(name, cause, ranks, tmp_path):
    first = diagnose(name, tmp_path).findings[0]

    assert (first.cause, first.ranks) == (cause, ranks)


@pytest.mark.parametrize("name", ["healthy/dumps", "healthy/json", "healthy/log"])
def test_uneven_batched_and_coalesced_calls_are_no_error(name, tmp_path):
    assert diagnose(name, tmp_path).root_cause is None
