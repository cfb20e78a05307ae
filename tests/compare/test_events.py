"""TensorBoard's event files, written by torch's SummaryWriter."""

import math
import shutil
import struct
import sys
from pathlib import Path

import pytest
from curves import between, losses, means, parting_step, plain
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from commsan import InputError, compare

summary_pb2 = pytest.importorskip("tensorboard.compat.proto.summary_pb2")
SummaryWriter = pytest.importorskip("torch.utils.tensorboard").SummaryWriter

START = 1_700_000_000


def write(folder, run, tag="train/loss", start=START, pace=1.0, beside=(), **options):
    """Write one event file, and return its path."""
    before = set(Path(folder).glob("*"))
    with SummaryWriter(folder) as writer:
        writer.add_text("args", "step 1 loss 9.0")
        for step, loss in run.items():
            time = start + pace * step
            writer.add_scalar(tag, loss, step, time, **options)
            for other in beside:
                writer.add_scalar(other, hash((folder, step)) % 97, step, time)
    [path] = set(Path(folder).glob("*")) - before
    return path


@pytest.mark.parametrize(
    ("tag", "beside"),
    [
        ("Loss/train", ["Loss/test", "Accuracy/train"]),
        ("lm loss", ["lm loss vs samples", "lm loss validation", "loss-scale"]),
        ("lm-loss-training/lm loss", ["lm-loss-validation/lm loss validation"]),
        (
            "loss_metrics/global_avg_loss",
            ["loss_metrics/global_max_loss", "validation_metrics/loss"],
        ),
        ("train/loss", ["eval/loss", "train/train_loss"]),
        ("train_loss_step", ["val_loss", "train_loss_epoch"]),
        ("reduced_train_loss", ["val_loss"]),
        ("grad-norm", ["grad-norm vs samples", "params-norm"]),
    ],
)
def test_each_frameworks_name(tag, beside):
    for folder, run in (("a", losses()), ("same", losses()), ("b", losses(parts_at=37))):
        write(folder, run, tag, beside=beside)
    report = compare("a", "same")
    assert (report.findings, report.gaps) == ((), ())
    report = compare("a", "b")
    assert (parting_step(report), report.root_cause.certainty) == (37, "proven")
    assert report.root_cause.evidence[0].text.startswith(f"{tag} = ")


@pytest.mark.parametrize("double", [False, True])
def test_tensors_agree_with_simple_values(double):
    write("a", losses())
    write("b", losses(parts_at=37), new_style=True, double_precision=double)
    assert parting_step(compare("a", "b")) == 37


@pytest.mark.parametrize(
    "tensor",
    [
        {"dtype": "DT_FLOAT", "tensor_content": struct.pack("<f", 2.5)},
        {"dtype": "DT_DOUBLE", "tensor_content": struct.pack("<d", 2.5)},
        {"dtype": "DT_HALF", "half_val": [0x4100]},
        {"dtype": "DT_BFLOAT16", "half_val": [0x4020]},
    ],
)
def test_tensors_as_tensorflow_packs_them(tensor):
    with SummaryWriter("a") as writer:
        summary = summary_pb2.Summary(value=[{"tag": "loss", "tensor": tensor}])
        writer.file_writer.add_summary(summary, 3)
    assert compare("a", "a").curves[0].values == (2.5,)


def test_a_file_of_any_name_an_archive_and_a_log():
    shutil.copy(write("a", losses()), "renamed")
    write("b", losses(parts_at=37))
    shutil.make_archive("b", "gztar", "b")
    assert parting_step(compare("renamed", "b.tar.gz")) == 37
    Path("a.log").write_text(plain(losses(), "step {step} loss {loss!r}\n"))
    assert compare("a.log", "a").findings == ()
    report = compare("a.log", "b")
    assert (parting_step(report), report.root_cause.certainty) == (37, "likely")


def test_lightnings_logger_counts_from_0_and_its_bar_from_1():
    bar = "\rEpoch 0: 50%|#| {}/60 [00:00<00:00, 30.00it/s, train_loss={:.3f}]"
    Path("a.log").write_text(
        "".join(bar.format(step, float(f"{loss:.3g}")) for step, loss in losses().items()) + "\n"
    )
    for folder, run in (("a", losses()), ("b", losses(parts_at=37))):
        write(folder, {step - 1: loss for step, loss in run.items()}, "train_loss")
    report = compare("a.log", "a")
    assert report.findings == ()
    assert "numbers its steps one lower" in report.gaps[0].summary
    assert parting_step(compare("a.log", "b")) == 37


def test_restarts_are_ordered_by_time_and_replace_what_they_repeat():
    write("a", losses())
    write("b/Jan31", between(losses(parts_at=31), 1, 40))
    write("b/Feb01", between(losses(), 31, 60), start=START + 1000)
    report = compare("a", "b")
    assert (report.findings, report.gaps) == ((), ())
    write("b/Feb01", between(losses(parts_at=51), 51, 60), start=START + 2000)
    report = compare("a", "b")
    assert parting_step(report) == 51 and "resumed" in report.root_cause.fix[0]


@pytest.mark.parametrize(("later", "words"), [(1000, "starts 2 times"), (0, "at one time")])
def test_several_runs_in_one_folder_are_not_merged_silently(later, words):
    write("a", losses())
    write("b/version_0", losses(parts_at=5))
    write("b/version_1", losses(parts_at=9), start=START + later)
    report = compare("a", "b")
    assert (parting_step(report), report.root_cause.certainty) == (9, "likely")
    assert words in report.gaps[0].summary


def test_ranks_that_write_their_own_files():
    for rank in range(3):
        own = {step: loss + rank for step, loss in losses().items()}
        write(f"a/rank_{rank}", own)
        write(f"b/rank_{rank}", own | (dict.fromkeys(range(37, 61), 9.0) if rank == 2 else {}))
    report = compare("a", "b")
    assert parting_step(report) == 37 and report.gaps == ()
    assert report.root_cause.context[0].startswith("only rank 2 differs")


def test_a_pipeline_stage_without_a_loss_and_a_validation_folder_are_left_out():
    tag = "loss_metrics/global_avg_loss"
    write("a/rank_0", dict.fromkeys(losses(), -1), tag)
    write("a/rank_1", losses(), tag)
    write("b/train", losses(), tag)
    write("b/validation", losses(parts_at=1), tag, start=START + 1000)
    report = compare("a", "b")
    assert (report.findings, report.gaps) == ((), ())
    assert report.curves[0].values == report.curves[1].values


def test_the_trainers_means_over_different_intervals():
    beside = ["train/epoch", "train/learning_rate"]
    write("a", means(losses(), 2), beside=beside)
    write("same", means(losses(), 10), beside=beside)
    write("b", means(losses(parts_at=33), 10), beside=beside)
    assert compare("a", "same").findings == ()
    assert parting_step(compare("a", "b")) == 40


def test_deepspeeds_samples_are_not_steps():
    write("a", losses(), "Train/Samples/train_loss")
    write("b", losses(parts_at=37), "Train/Samples/train_loss")
    write("c", losses())
    assert "at sample 37" in compare("a", "b").root_cause.summary
    with pytest.raises(InputError, match="cannot be lined up"):
        compare("a", "c")


def test_a_loss_of_another_name_is_offered_and_can_be_named():
    write("a", losses(), "objective/nll", beside=["lr"])
    write("b", losses() | dict.fromkeys(range(50, 61), math.nan), "objective/nll")
    with pytest.raises(InputError, match="It has objective/nll, lr; name the loss with --loss"):
        compare("a", "b")
    with pytest.raises(InputError, match="metric called 'nll'; they have objective/nll"):
        compare("a", "b", loss="nll")
    assert parting_step(compare("a", "b", loss="objective/nll")) == 50


def test_step_time_comes_from_the_events_times():
    write("a", losses())
    write("b", losses(), pace=1.5)
    [finding] = compare("a", "b").findings
    assert finding.summary == "in b, each step takes 50% longer than in a, from the start"


def test_without_the_extra(monkeypatch):
    write("a", losses())
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(InputError, match=r"^a/events.*pip install 'commsan\[tensorboard\]'$"):
        compare("a", "a")
    Path("a/train.log").write_text(plain(losses()))
    assert "needs the tensorboard package" in compare("a", "a").gaps[0].summary


@pytest.fixture
def whole():
    return write("a", losses(20)).read_bytes()


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.integers(1, 700), st.integers(0, 255))
def test_a_cut_or_a_changed_byte_is_never_a_difference(whole, back, flip):
    at = len(whole) - back
    rest = bytes([whole[at] ^ flip]) + whole[at + 1 :] if flip else b""
    Path("damaged").write_bytes(whole[:at] + rest)
    report = compare("a", "damaged")
    assert report.findings == ()
    assert report.gaps or len(report.curves[1].steps) < 20
