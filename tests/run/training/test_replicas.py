"""--check-training: copies that differ, batches that do not, and their look-alikes."""

import re
from pathlib import Path

import pytest
from fault_suite import launch, shared_on_gpu
from jobs import marked_lines, sanitize
from msgspec.structs import replace

from commsan.analysis.grouping import grouped_by
from commsan.model.recording import NodeState
from commsan.readers.recording import stored
from commsan.readers.recording.reader import Recorded
from commsan.supervisor.final_report import final_report

PROGRAM = Path(__file__).with_name("ddp_replicas.py")
# The ranks, the step, the first parameter, and the end of the summary.
DIVERGED = {
    "scheduler_on_one_rank": ([0], 3, "up.weight", "their learning rates differ"),
    "closure_with_two_rates": ([1], 2, "up.weight", "their learning rates differ"),
    "loss_scale": ([1], 1, "up.weight", "their loss scales differ"),
    "checkpoint_on_one_rank": ([0], 1, "down.weight", "their initial values differ"),
    "composable": ([3], 2, "down.bias", "although they stepped alike"),
    "state_on_one_rank": ([0], 1, "up.weight", "their optimizers' states differ"),
    "clipped_on_one_rank": ([2], 2, "up.weight", "they step with different gradients"),
    "update_skipped": ([3], 4, "up.weight", "different numbers of optimizer steps"),
    "written_late": ([1], 24, "norm.bias", "by step 24"),
    "compressed_with_two_rates": ([2], 1, "up.weight", "their learning rates differ"),
    "zero_redundancy": ([2], 3, "up.bias", "although they stepped alike"),
    "hsdp": ([1, 3], 4, "down.weight", "although they stepped alike"),
    "hsdp_update_skipped": ([1, 3], 3, "up.weight", "different numbers of optimizer steps"),
    "fsdp1_hybrid": ([0, 2], 1, "the flat parameter", "their learning rates differ"),
    "replicated_dtensor": ([0, 1], 2, "down.bias", "although they stepped alike"),
}
SUSPECTED = {
    "written_after_the_last_check": ([1], "norm.bias on rank 1"),
    "temperature_outside": ([0, 1, 2, 3], "parameter 6 of the optimizer"),
}
DUPLICATED = {
    "shared_seed": ("ranks 0-3", "seed"),
    "seeded_by_local_rank": ("ranks 0, 2", "seed"),
    "shared_seed_under_fsdp": ("ranks 0-3", "seed"),
    "no_sampler": ("ranks 0-3", "DistributedSampler"),
    "unsharded_stream": ("ranks 0-3", "IterableDataset"),
}
CORRECT = re.findall(r"^def (ok_\w+)", PROGRAM.read_text(), re.MULTILINE)
NOT_COMPARED = {
    "weights": (
        "ok_local_steps",
        "ok_post_local_sgd",
        "ok_context_parallel",
        "ok_best_weights_on_rank_0",
    ),
    "batches": ("ok_constant_input",),
}


def record(folder, ranks, names, *flags, env=None):
    """Return the job, and a report on each of its worlds alone."""
    job = sanitize(launch(ranks, PROGRAM, *names), folder, *flags, env=env)
    assert "Traceback" not in job.stderr, job.stderr
    assert not [gap for gap in job.report["gaps"] if "bug" in gap["remedy"]], job.stderr
    (node,) = job.out.glob(f"*/*{stored.NODE_SUFFIX}")
    state = stored.decode((node / stored.STATE_FILE).read_bytes(), NodeState)
    files = {path.name: path for path in node.glob("*.segment")}
    by_rank = grouped_by(sorted(state.ranks, key=lambda s: s.recording), lambda s: s.rank)
    worlds = zip(*by_rank.values(), strict=True)
    return job, {
        name: final_report(Recorded([replace(state, ranks=summaries)], [], lambda _: files))
        for name, summaries in zip(names, worlds, strict=True)
    }


@pytest.fixture(scope="module", params=[pytest.param({}, id="gloo"), shared_on_gpu("replicas")])
def recorded(request, tmp_path_factory):
    names = [*DIVERGED, *SUSPECTED, *DUPLICATED, *CORRECT]
    folder = tmp_path_factory.mktemp("replicas")
    return record(folder, 4, names, "--check-training", env=request.param)


@pytest.fixture
def report(recorded, name):
    return recorded[1][name]


def alarms(report):
    return [f for f in report.findings if f.severity != "note" and f.cause != "process.slow"]


def check_divergence(report, ranks, step, parameter, reason):
    (finding,) = alarms(report)
    assert (finding.cause, finding.severity) == ("replica.diverged", "error")
    assert (list(finding.ranks), finding.step) == (ranks, step), finding
    assert finding.summary.startswith(parameter) and finding.summary.endswith(reason)
    assert finding.sites[0].line in marked_lines(PROGRAM, "step")


@pytest.mark.parametrize("name", DIVERGED)
def test_names_the_rank_the_step_the_parameter_and_the_reason(report, name):
    check_divergence(report, *DIVERGED[name])
    assert report.stages == ()


@pytest.mark.parametrize("name", ["written_late"])
def test_says_between_which_checks_it_began(report):
    assert "equal before the update of step 20" in report.root_cause.context[0]


@pytest.mark.parametrize("name", SUSPECTED)
def test_only_warns_where_the_difference_may_be_meant(report, name):
    (finding,) = alarms(report)
    ranks, start = SUSPECTED[name]
    assert (finding.severity, finding.certainty) == ("warning", "possible")
    assert list(finding.ranks) == ranks and finding.summary.startswith(start)


@pytest.mark.parametrize("name", DUPLICATED)
def test_warns_of_ranks_that_train_on_the_same_samples(report, name):
    (finding,) = alarms(report)
    who, fix = DUPLICATED[name]
    assert (finding.cause, finding.severity) == ("input.duplicated", "warning")
    assert (finding.ranks, finding.step) == ((0, 1, 2, 3), 1)
    assert who in finding.summary and fix in finding.fix[0]
    assert (finding.sites[0].line in marked_lines(PROGRAM, "loader")) == (fix != "seed")


@pytest.mark.parametrize("name", CORRECT)
def test_stays_quiet_and_says_what_it_compared(report, name):
    assert alarms(report) == []
    skipped = {stage.name for stage in report.stages if stage.status == "skipped"}
    assert [stage.name for stage in report.stages] == ["weights", "batches"]
    assert skipped == {part for part, names in NOT_COMPARED.items() if name in names}


def test_the_run_itself_reports_them(recorded):
    job, _ = recorded
    assert job.status == 1 and {f["cause"] for f in job.errors} == {"replica.diverged"}
    assert re.search(r"rank 1 +loss scale 256", job.stderr), job.stderr


def test_without_the_flag_one_line_says_what_was_not_compared(tmp_path):
    job, _ = record(tmp_path, 2, ["scheduler_on_one_rank"])
    assert (job.status, job.report["gaps"]) == (0, [])
    (line,) = (line for line in job.stderr.splitlines() if "--check-training" in line)
    assert "weights and batches were not compared" in line
