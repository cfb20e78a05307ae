"""Matched calls that serve different modules, or come from crossed lines, in real jobs."""

import re
from pathlib import Path

import pytest
from fault_suite import launch
from jobs import marked_lines, only_error, sanitize

import commsan
from commsan.model.recording import NodeState
from commsan.readers.recording import stored

CAUSE = "collective.site-mismatch"
MODULES, LINES = (Path(__file__).with_name(f"{n}.py") for n in ("served_modules", "crossed_lines"))
STAND_IN = {"NCCL_STAND_IN": "nccl"}

# The step, what rank 2 and the others served, and words of the fix.
SERVED = {
    "fsdp2_experts": (3, "experts.0", "experts.1", "same modules"),
    "fsdp2_experts_without_root": (1, "experts.0", "experts.1", "same modules"),
    "fsdp2_actor_and_reference": (None, "Mixture #2", "Mixture", "Run the models"),
    "fsdp1_experts": (2, "experts.0", "experts.1", "same modules"),
    "tensor_parallel_experts": (3, "experts.0.down", "experts.1.down", "same modules"),
    "dtensors_saved_in_another_order": (None, "experts.2.up.weight", "0.up.weight", "sort"),
    "gradients_of_other_experts": (2, "0.up.weight.grad", "1.up.weight.grad", "zeros"),
    "ddp_parameters_in_another_order": (None, "heads.text.weight", "heads.image.weight", "sorted"),
    "ddp_models_in_another_order": (1, "of Block #2", "up.weight to down.bias", "Run the models"),
}
# What rank 2 and the others passed.
CROSSED = {
    "arms_in_another_order": ("accuracy", "loss"),
    "three_metrics_in_two_functions": ("recall", "loss"),
    "broadcasts_in_another_order": ("mean", "deviation"),
    "metric_functions_in_another_order": ("accuracy", "loss"),
    "one_call_moved": ("recall", "loss"),
}


def correct(program):
    return re.findall(r"^def (ok_\w+)", program.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    command = launch(3, MODULES, *SERVED, *correct(MODULES))
    return sanitize(command, tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    """It runs on the stand-in, whose hosts run ahead, and its last world never ends."""
    command = launch(3, LINES, *CROSSED, *correct(LINES), "hangs_one_call_ahead")
    return sanitize(command, tmp_path_factory.mktemp("lines"), "--on-hang", "stop", env=STAND_IN)


def subjects(job, scenario):
    """Return each different call of rank 0 that serves something."""
    (path,) = job.out.glob("*/*.commsan/state")
    ranks = stored.decode(path.read_bytes(), NodeState).ranks
    (own,) = (each for each in ranks if each.rank == 0 and each.address.endswith(scenario))
    files = {each.name: each for each in path.parent.iterdir()}
    lanes = {lane.key: 0 for lane in own.lanes}
    ops, _ = stored.read_ops(stored.segments_of(files, own.recording), lanes)
    return [(op.kind, op.subject) for op in ops if op.subject]


@pytest.mark.parametrize("name", SERVED)
def test_names_both_modules_and_the_step(modules, name):
    step, odd, usual, fix = SERVED[name]
    finding = modules.errors[[*SERVED].index(name)]
    assert (finding["cause"], finding["ranks"], finding["step"]) == (CAUSE, [2], step)
    assert re.search(f"{odd} on rank 2 with .*{usual} on ranks 0-1", finding["summary"])
    assert fix in finding["fix"][0]
    if "experts" in name and "gradients" not in name:
        assert {finding["sites"][0]["line"]} == marked_lines(MODULES, "skips")


def test_correct_models_add_no_finding_and_no_gap(modules):
    assert (len(modules.report["findings"]), modules.report["gaps"]) == (len(SERVED), [])
    assert "Traceback" not in modules.stderr and "stopping" not in modules.stderr


@pytest.mark.parametrize("name", ["ok_fsdp1", "prefetch_and_one_rank_checkpointing"])
def test_every_call_of_fsdp_names_its_unit(modules, name):
    calls = subjects(modules, name)
    units = ["Mixture", "experts.0", "experts.1", "experts.2"]
    assert calls[:4] == [("all_gather", unit) for unit in units]
    assert [unit for kind, unit in calls if kind == "reduce_scatter"] == units[::-1] * 4
    assert len(calls) == 4 * (4 + 3 + 4)  # the root stays gathered for backward


def test_ddps_calls_name_their_parameters(modules):
    assert subjects(modules, "ok_ddp_buckets_and_buffers")[-3:] == [
        ("broadcast", "buffers of Sequential #2"),
        ("all_reduce", "gradients of 2.weight to 3.bias of Sequential #2"),
        ("all_reduce", "gradients of 0.weight to 1.bias of Sequential #2"),
    ]


def test_buckets_of_one_size_keep_their_own_names(modules):
    names = [name.split()[2] for _, name in subjects(modules, "ok_ddp_buckets_of_one_size")[-24:]]
    assert names == ["2.weight", "1.weight", "0.weight"] * 8


def test_redistributions_name_their_module_forward_and_backward(modules):
    assert subjects(modules, "ok_sequence_parallel_compiled_whole")[:6] == [
        ("all_gather", "0"),
        ("reduce_scatter", "0.down"),
        ("all_gather", "1"),
        ("reduce_scatter", "1.down"),
        ("all_gather", "1.down"),
        ("reduce_scatter", "1"),
    ]


def test_the_timeline_shows_subjects(modules):
    assert "experts.1" in {call["subject"] for call in modules.report["timeline"]}


@pytest.mark.parametrize("name", CROSSED)
def test_warns_of_crossed_lines(lines, name):
    finding = lines.having(CAUSE)[[*CROSSED].index(name)]
    odd, usual = CROSSED[name]
    assert (finding["severity"], finding["ranks"]) == ("warning", [2])
    said = "\n".join([finding["summary"], *finding["context"]])
    assert re.search(f"{odd}.* on rank 2 .*{usual}.* on ranks 0-1", said)
    assert {finding["sites"][0]["line"]} == marked_lines(LINES, name)


def test_correct_lines_add_no_warning(lines):
    assert len(lines.having(CAUSE)) == len(CROSSED)


def test_a_hang_is_reported_where_a_rank_got_ahead(lines):
    finding = only_error(lines, "collective.op-mismatch", [2])
    assert {finding["sites"][0]["line"]} == marked_lines(LINES, "hangs_one_call_ahead")
    assert finding["step"] in (1, 2)


def test_diagnose_finds_the_same(lines):
    found = commsan.diagnose([lines.out]).findings
    assert [f.summary for f in found] == [f["summary"] for f in lines.report["findings"]]


def test_units_of_two_sizes_are_different_calls_and_no_uneven_batch(tmp_path):
    command = launch(3, MODULES, "hangs_after_fsdp2_units_of_two_sizes")
    job = sanitize(command, tmp_path, "--on-hang", "stop", env=STAND_IN)
    finding = only_error(job, "collective.op-mismatch", [2])
    assert "experts.0 on rank 2 with experts.1" in finding["summary"]
    assert ({finding["sites"][0]["line"]}, finding["step"]) == (marked_lines(MODULES, "skips"), 2)
