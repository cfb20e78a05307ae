"""Dumps with the opcodes of torch's own pickler, from the benchmark's generator."""

import runpy
import shutil
from pathlib import Path

import pytest

from commsan import diagnose

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "make_dumps.py"))
CAUSES = {
    "missing-rank": "collective.missing-rank",
    "no-dump": "collective.missing-rank",
    "dtype": "collective.dtype-mismatch",
    "shape": "collective.shape-mismatch",
    "op": "collective.op-mismatch",
}


def generate(folder, **options):
    options = {"ranks": 16, "tp": 4, "entries": 300, "culprit": 6} | options
    GENERATOR["main"]([str(folder), *(f"--{name}={value}" for name, value in options.items())])
    return folder


def errors(folder):
    return [(f.cause, f.ranks) for f in diagnose(folder).findings if f.severity == "error"]


@pytest.mark.parametrize("lookahead", [0, 200])
@pytest.mark.parametrize("layout", [{}, {"ranks": 4, "tp": 2, "culprit": 0}, {"calls": 0}])
@pytest.mark.parametrize("fault", CAUSES)
def test_every_fault_gives_exactly_its_culprit(tmp_path, fault, layout, lookahead):
    generate(tmp_path, fault=fault, lookahead=lookahead, **layout)
    assert errors(tmp_path) == [(CAUSES[fault], (layout.get("culprit", 6),))]


def test_a_healthy_job_has_no_finding_and_lacks_only_timings(tmp_path):
    report = diagnose(generate(tmp_path, fault="none"))
    assert (report.findings, len(report.groups)) == ((), 9)
    assert [gap.remedy for gap in report.gaps] == ["Set TORCH_NCCL_ENABLE_TIMING=1."]


def test_the_chain_and_the_lines_are_shown(tmp_path):
    finding = diagnose(generate(tmp_path, ranks=64, tp=8, culprit=43, calls=500)).root_cause
    assert "ranks 0-39, 48-63 wait for 40-42, 44-47, which wait for 43" in finding.context
    assert "/workspace/trainer/tensor_parallel.py" in [site.file for site in finding.sites]


@pytest.mark.parametrize("fault", ["missing-rank", "no-dump"])
def test_hosts_so_far_ahead_that_the_ring_lost_the_stuck_call(tmp_path, fault):
    generate(tmp_path, fault=fault, entries=20, lookahead=200, calls=1000)
    assert errors(tmp_path) == [("collective.missing-rank", (6,))]
    assert any("overwritten" in gap.summary for gap in diagnose(tmp_path).gaps)


@pytest.mark.parametrize("innocent", [0, 2, 7])
@pytest.mark.parametrize("fault", CAUSES)
def test_an_innocent_rank_whose_dump_is_truncated_is_a_gap(tmp_path, fault, innocent):
    cut = generate(tmp_path, fault=fault) / f"nccl_trace_rank_{innocent}"
    cut.write_bytes(cut.read_bytes()[:9000])
    assert errors(tmp_path) == [(CAUSES[fault], (6,))]
    assert (str(cut), "is truncated") in [(g.file, g.summary) for g in diagnose(tmp_path).gaps]


@pytest.mark.parametrize("seeds", [(0, 1), (1, 2), (2, 3), (3, 4)])
def test_the_stale_dump_of_a_culprit_that_wrote_none_is_set_aside(tmp_path, seeds):
    old = generate(tmp_path / "old", fault="dtype", culprit=13, seed=seeds[0])
    new = generate(tmp_path / "new", fault="no-dump", seed=seeds[1])
    shutil.copy(old / "nccl_trace_rank_6", new)
    assert errors(new) == [("collective.missing-rank", (6,))]
    assert any("earlier attempt" in gap.summary for gap in diagnose(new).gaps)


def test_two_restarts_side_by_side_are_two_attempts(tmp_path):
    generate(tmp_path / "z", fault="dtype", culprit=13, seed=0, calls=900)
    generate(tmp_path / "a", fault="missing-rank", seed=1, calls=900)
    found = [(f.cause, f.ranks, f.attempt) for f in diagnose(tmp_path).findings]
    assert found == [("collective.missing-rank", (6,), 1), ("collective.dtype-mismatch", (13,), 0)]


def test_copies_and_a_folder_for_each_host_change_nothing(tmp_path):
    flat = generate(tmp_path / "flat")
    for rank in range(16):
        (host := tmp_path / "hosts" / f"node{rank // 4}").mkdir(parents=True, exist_ok=True)
        shutil.copy(flat / f"nccl_trace_rank_{rank}", host / f"rank_{rank}")
    for name in ("rank_15 (1)", "rank_15.bak", "renamed", "rank_2"):
        shutil.copy(host / "rank_15", host / name)
    assert errors(tmp_path / "hosts") == errors(tmp_path) == [("collective.missing-rank", (6,))]
    assert diagnose(tmp_path).gaps == ()


def test_an_archive_reads_like_its_folder(tmp_path):
    archive = shutil.make_archive(str(tmp_path / "job"), "gztar", generate(tmp_path / "dumps"))
    assert errors(archive) == [("collective.missing-rank", (6,))]


def test_one_dump_of_many_blames_no_one(tmp_path):
    assert errors(generate(tmp_path) / "nccl_trace_rank_0") == [("timeout.unexplained", ())]


def test_the_culprits_own_error_is_the_root_cause(tmp_path):
    (generate(tmp_path) / "job.log").write_text(
        "[rank6]: Traceback (most recent call last):\n"
        '[rank6]:   File "/workspace/trainer/model.py", line 148, in forward\n'
        "[rank6]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
    )
    assert errors(tmp_path) == [("process.device-oom", (6,))]
    waiting = {rank for each in diagnose(tmp_path).root_cause.fallout for rank in each.ranks}
    assert waiting == set(range(16)) - {6}
