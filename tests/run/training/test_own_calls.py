"""The checks on a rank's own buffers, losses and samplers, beside what the calls really give."""

import re
from pathlib import Path

import pytest
from fault_suite import ON_GPU, launch, shared_on_gpu
from jobs import execute, marked_lines, sanitize

PROGRAM = Path(__file__).with_name("ddp_own_calls.py")
CAUSES = {
    "layout": ("error", "buffer.layout"),
    "aliased": ("error", "buffer.aliased"),
    "discarded": ("warning", "buffer.discarded"),
    "autograd": ("warning", "autograd.not-differentiable"),
    "sampler": ("warning", "input.not-reshuffled"),
}
NAMES = re.findall(rf"^def ((?:ok|{'|'.join(CAUSES)})_\w+)", PROGRAM.read_text(), re.MULTILINE)
# NCCL raises an error for these strides.
REFUSED_BY_NCCL = {
    *("layout_column", "layout_later_step", "layout_expanded", "layout_transposed_root"),
    "layout_scattered_columns",
}
# The stand-in copies inputs as a call is issued, and a GPU is quick, so this race does no damage.
UNDAMAGED_ON_NCCL = "aliased_exchange"
ON_GLOO = [name for name in NAMES if not name.endswith("_on_nccl")]
ON_NCCL = [name for name in NAMES if not name.endswith("_on_gloo") and name not in REFUSED_BY_NCCL]
# A loader's forked workers cannot use CUDA.
WITH_WORKERS = "sampler_with_workers"
SETUPS = {
    "gloo": (ON_GLOO, (), {}),
    "nccl": (ON_NCCL, (), {"NCCL_STAND_IN": "nccl"}),
    "every_flag": (ON_GLOO, ("--strict", "--protect", "--fingerprint"), {}),
}
REAL_NCCL = ([name for name in ON_NCCL if name != WITH_WORKERS], (), ON_GPU)
ONE_RANK = {
    "layout_expanded": [0],
    "layout_transposed_root": [0],
    "layout_channels_last_on_one": [1],
    "layout_scattered_columns": [0],
    "layout_sent_on_nccl": [0],
    "aliased_slices": [0],
    "discarded_async_on_gloo": [1],
    "discarded_received": [1],
}


@pytest.fixture(scope="module", params=[*SETUPS, shared_on_gpu("own-calls", "gpu")])
def job(request, tmp_path_factory):
    names, flags, env = SETUPS.get(request.param, REAL_NCCL)
    folder = tmp_path_factory.mktemp(request.param)
    job = sanitize(launch(2, PROGRAM, *names), folder, *flags, env=env)
    job.names, job.setup = names, request.param
    return job


def leading_with(job, name):
    lines = marked_lines(PROGRAM, name)
    return [f for f in job.report["findings"] if f["sites"] and f["sites"][0]["line"] in lines]


def test_only_the_faulty_programs_get_wrong_results(job):
    results = re.findall(r"^(\w+) (True|False)$", job.stdout, re.MULTILINE)
    assert len(results) == 2 * len(job.names), job.stderr
    wrong = {name for name, is_right in results if is_right == "False"}
    wrong |= {UNDAMAGED_ON_NCCL} if job.setup in ("nccl", "gpu") else set()
    assert wrong == {name for name in job.names if not name.startswith("ok_")}


def test_each_fault_is_one_finding_at_its_line(job):
    faulty = [name for name in job.names if not name.startswith("ok_")]
    found = {
        name: [(f["severity"], f["cause"], f["ranks"]) for f in leading_with(job, name)]
        for name in faulty
    }
    assert found == {
        name: [(*CAUSES[name.partition("_")[0]], ONE_RANK.get(name, [0, 1]))] for name in faulty
    }


def test_nothing_else_is_reported(job):
    expected = [finding for name in job.names for finding in leading_with(job, name)]
    others = [f for f in job.report["findings"] if f not in expected and f["severity"] != "note"]
    assert [f for f in others if f["cause"] != "process.slow"] == []
    assert not [gap for gap in job.report["gaps"] if "stopped recording" in gap["summary"]]
    assert (job.status, job.report["action"]) == (1, "fix")


def test_a_finding_fits_its_instance(job):
    (copy,) = leading_with(job, "discarded_contiguous")
    assert "`result = partial.contiguous()`" in copy["fix"][0]
    (scaled,) = leading_with(job, "autograd_divided_twice")
    assert "2 times too small" in scaled["summary"]
    (sampler,) = leading_with(job, "sampler_plain")
    assert sampler["sites"][1]["code"] == "for batch in loader:"
    assert [f["step"] for f in leading_with(job, "layout_later_step")] in ([7], [])


def test_strides_are_flagged_exactly_where_gloo_gives_wrong_values(tmp_path):
    job = execute(launch(2, PROGRAM.with_name("gloo_strides.py")), tmp_path)
    rows = [line.split() for line in job.stdout.splitlines() if line.endswith(("True", "False"))]

    assert len(rows) == 320, job.stderr
    assert [row for row in rows if row[-2] != row[-1]] == []
    assert {row[-1] for row in rows} == {"True", "False"}
