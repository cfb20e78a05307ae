"""A skipped step or a short shard is reported where it happened, not where the ranks got stuck."""

import os
import shutil
from pathlib import Path

import pytest
from fault_suite import GPU_LIMIT, ON_GPU, UNTIL_ALL_STALL, at_once
from jobs import marked_lines, sanitize

import commsan
from commsan.analysis.recordings.worlds import recorded_worlds
from commsan.model.recording import NodeState
from commsan.readers.python_source import read_python
from commsan.readers.recording import stored

HERE = Path(__file__).parent
SCRIPT = HERE / "uneven_steps.py"
# The step, and the start of the summary.
CASES = {
    "skips_a_bad_loss": (4, "rank 1 ran 11 backward passes and rank 0 ran 12, from step 4"),
    "skips_a_batch": (5, "rank 1 ran 10 backward passes and rank 0 ran 11, from step 5"),
    "steps_without_backward": (3, "rank 1 ran 7 backward passes and rank 0 ran 8, from step 3"),
    "skips_among_crops": (25, "rank 1 ran 29 backward passes and rank 0 ran 30, from step 25"),
    "runs_out_of_memory": (5, "rank 1 ran 7 backward passes and rank 0 ran 8, from step 5"),
    "short_shard": (5, "rank 1 has 4 batches in epoch 1 and rank 0 has 5, from step 5"),
    "skips_unseen": (None, "rank 1 "),
    "filters_and_evaluates_alone": (5, "only rank 0 calls"),
    "filters_and_gets_stuck": (5, "rank 1 has not reached"),
}


@pytest.fixture(scope="module", params=[{}, {"NCCL_STAND_IN": "nccl"}], ids=["gloo", "stand-in"])
def job(request, tmp_path_factory):
    """Its script is gone by the time that any test looks."""
    folder = tmp_path_factory.mktemp("uneven")
    script = Path(shutil.copy(SCRIPT, folder))
    command = at_once(script, dict.fromkeys(CASES, 2))
    job = sanitize(command, folder, *UNTIL_ALL_STALL, env=request.param)
    script.unlink()
    return job


@pytest.mark.parametrize("name", CASES)
def test_names_the_step_and_the_line(job, name):
    check(job, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["skips_a_bad_loss", "skips_a_batch", "short_shard"])
def test_names_them_on_a_gpu(name, tmp_path):
    check(sanitize(at_once(SCRIPT, {name: 2}), tmp_path, *GPU_LIMIT, env=ON_GPU), name)


def check(job, name):
    (finding,) = (f for f in job.errors if any(site["function"] == name for site in f["sites"]))
    step, summary = CASES[name]

    assert (finding["step"], finding["summary"][: len(summary)]) == (step, summary), finding
    assert finding["sites"][0]["line"] in marked_lines(SCRIPT, name), finding


def test_diagnose_says_the_same_without_the_source(job):
    later = {(f.summary, f.sites[0].line) for f in commsan.diagnose(job.out).findings if f.sites}

    assert {(f["summary"], f["sites"][0]["line"]) for f in job.errors} <= later


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_file_that_was_edited_before_the_last_calls_is_not_read(job, is_edited, tmp_path):
    node = stored.decode(next(Path(job.out).rglob("state")).read_bytes(), NodeState)
    recorded = recorded_worlds([node])[0]
    recorded.read_python = read_python
    first_ns = min(op.time_ns for op in recorded.ranks[0].recent)
    script = shutil.copy(SCRIPT, tmp_path)
    os.utime(script, ns=(0, first_ns - 1 if is_edited else node.started_ns + 1))

    assert (recorded.world({}).read_python(script) is None) == is_edited
