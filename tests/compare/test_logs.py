import gzip
import io
import json
import math
import random
from pathlib import Path

import pytest
from click.testing import CliRunner
from curves import between, compared, losses, means, parting, plain
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan import InputError, compare, render_report
from commsan.cli import main
from commsan.readers.curves.formats import entries


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def megatron(run):
    return "".join(
        f"3:  [2025-04-13 23:41:12] iteration {step:8d}/    1000 | consumed samples: {step:12d} |"
        f" elapsed time per iteration (ms): {random.random():.1f} |"
        + (f" lm loss: {loss:.6E} |" if loss > 0 else "")
        + f" load_balancing_loss: {random.random():.6E} | loss scale: 1.0 | grad norm: 0.812 |"
        f" number of skipped iterations:   0 | number of nan iterations: {math.isnan(loss):3d} |\n"
        f"3:  validation loss at iteration {step} | lm loss value: {random.random():.6E} |\n"
        for step, loss in run.items()
    )


def torchtitan(run):
    head = "[rank{}]:[titan] 2025-10-01 12:00:00,000 - root - INFO - \x1b[31m"
    return "".join(
        f"{head.format(rank)}step: {step:2}  \x1b[32mloss: {loss if rank else -1:8.5f}  "
        "\x1b[38;2;180;60;0mgrad_norm:  1.2000  \x1b[36mmemory:  1.00GiB(1.00%)\x1b[39m\n"
        f"{head.format(rank)}validate step: {step:2}  loss: {random.random():7.4f}  memory: 1GiB\n"
        for step, loss in run.items()
        for rank in random.sample(range(3), 3)
    )


def transformers(run, bars=True, quoted=True):
    text = ""
    for step, loss in run.items():
        logs = {"loss": loss, "grad_norm": 1.5, "learning_rate": 1e-4, "epoch": step / 23}
        shown = {name: f"{value:.4g}" for name, value in logs.items()}
        if not quoted:
            shown = logs | {"loss": round(loss, 4), "epoch": round(step / 23, 2)}
        bar = f"\r{step:3d}%|██  | {{}}/100 [00:01<00:01, 29.74it/s]" * bars
        text += bar.format(step - 1) + "\r     \r" * bars + f"{shown}\n" + bar.format(step)
    return text + f"\n{{'eval_loss': {random.random()}, 'epoch': 3.0}}\n"


def lightning(run):
    text, postfix = "", ""
    for step, loss in run.items():
        epoch, done = divmod(step - 1, 25)
        bar = f"\rEpoch {epoch}:  50%|█████     | {{}}/25 [00:00<00:00, 30.00it/s{{}}]"
        text += bar.format(0, postfix) * (not done) + bar.format(done + 1, postfix)
        postfix = f", v_num=0, val_loss={random.random():.3f}, train_loss={loss:.3f}"
        text += bar.format(done + 1, postfix)
    return text + "\n"


def deepspeed(run):
    return plain(run, "n1: steps: {step} loss: {loss:.4f} iter time (s): 0.100 samples/sec: 9.0\n")


def by_epoch(run):
    return "".join(
        f"Epoch: [{(step - 1) // 25}][{(step - 1) % 25 + 1:3d}/25]\tLoss {loss:.4e} (9.9)\n"
        for step, loss in run.items()
    )


STYLES = [plain, megatron, torchtitan, transformers, lightning, deepspeed, by_epoch]


@pytest.mark.parametrize("style", STYLES)
def test_each_framework_parts_at_the_right_step(style):
    assert parting(style(losses()), style(losses())) is None
    assert parting(style(losses()), style(losses(parts_at=37))) == 37


@pytest.mark.parametrize(
    ("line", "step", "numbers"),
    [
        ("Step 1,200 | Loss: 2.5 | Grad norm: 0.3", 1200, {"loss": "2.5", "grad norm": "0.3"}),
        ('{"loss": 1e-3, "step": 7}', 7, {"loss": "1e-3"}),
        ("iter 10: loss 3.2001, time 12.00ms", 10, {"loss": "3.2001"}),
        ("step 0: train loss 4.25, val loss 4.5", 0, {"loss": "4.25"}),
        ("Epoch [1/5], Step [100/600], Loss: 0.4.", 100, {"loss": "0.4"}),
        ("step=3 aux loss=9 loss=tensor(0.25, grad_fn=<M>)", 3, {"loss": "0.25"}),
        ("batch 64 global_step 9 train/loss NaN", 9, {"loss": "NaN"}),
        ("step 5 loss -inf", 5, {"loss": "-inf"}),
        (
            "Training epoch 1, iteration 0/999 | global_step: 19 | reduced_train_loss: 11.03",
            19,
            {"loss": "11.03"},
        ),
        ("step 5 val_loss 2.0", None, None),
        ("eval step 5 loss 2.0", None, None),
        ("step 5 loss scale 65536.0, loss info follows", None, None),
        ("step 5: packet loss 3%", None, None),
    ],
)
def test_lines_as_people_print_them(line, step, numbers):
    found = [(entry.step, entry.numbers) for entry in entries(line)]
    assert found == ([(step, numbers)] if numbers else [])


def test_report_quotes_both_lines_and_shows_the_values_around():
    report = compared("start\n" + plain(losses()), plain(losses(parts_at=37)))
    root, bad = report.root_cause, losses(parts_at=37)
    assert (root.cause, root.certainty, root.ranks) == ("data.diverged", "proven", ())
    assert "step 37" in root.summary
    assert [(e.file, e.line) for e in root.evidence] == [("good.log", 38), ("bad.log", 37)]
    assert root.evidence[1].text == f"step 37 loss {bad[37]:.6f}"
    assert f"{bad[39]:.5f}"[:-1] in render_report(report)


def test_gradient_norm_that_parts_first_leads():
    good, bad = megatron(losses()), megatron(losses(parts_at=37)).splitlines(keepends=True)
    bad[70] = bad[70].replace("0.812", "0.900")
    root = compared(good, "".join(bad)).root_cause
    assert root.summary.startswith("the grad norm first differs at step 36")
    assert "the loss parts at step 37" in root.context


def test_tolerances():
    good, bad = plain(losses()), plain(losses(parts_at=9, by=0.001))
    assert parting(good, bad) == parting(good, bad, atol=0.0009) == 9
    assert parting(good, bad, atol=0.0011) is parting(good, bad, rtol=1e-3) is None
    for wrong in (-1, math.nan):
        with pytest.raises(InputError, match="rtol must be"):
            compared(good, bad, rtol=wrong)


def test_last_digit_counts_unless_one_run_printed_fewer():
    assert parting(plain(losses()), plain(losses(parts_at=9, by=1e-6))) == 9
    assert parting(plain(losses()), plain(losses(), "step {step} loss {loss:.3f}\n")) is None
    assert parting("step 1 loss 3.0\nstep 2 loss 2.5\n", "step 1 loss 3\nstep 2 loss 2.51\n") == 2


@pytest.mark.parametrize("style", [megatron, transformers])
@pytest.mark.parametrize("intervals", [(1, 10), (4, 10), (10, 5)])
def test_means_over_different_intervals_are_compared_as_means(style, intervals):
    good = style(means(losses(), intervals[0]))
    assert parting(good, style(means(losses(), intervals[1]))) is None
    assert parting(good, style(means(losses(parts_at=33), intervals[1]))) == 40


def test_sampled_values_are_compared_at_shared_steps():
    sparse = {step: loss for step, loss in losses(parts_at=33).items() if step % 10 == 0}
    assert parting(plain(losses()), plain(sparse)) == 40


@pytest.mark.parametrize("quoted", [True, False])
def test_trainer_without_bars_is_lined_up_by_epochs(quoted):
    def log(run, interval, bars=False):
        return transformers(means(run, interval), bars, quoted)

    assert parting(log(losses(), 2), log(losses(), 10)) is None
    assert parting(log(losses(), 2), log(between(losses(), 21, 60), 2)) is None
    assert parting(log(losses(), 2, bars=True), log(losses(parts_at=33), 10)) == 40
    told = "TrainingArguments(\nlogging_steps=5,\n)\n"
    assert parting(told + log(losses(), 5), told + log(losses(parts_at=33), 5)) == 35


def test_trainer_state_in_checkpoints():
    for name, run in (("a", losses()), ("b", losses(parts_at=33) | {60: math.nan})):
        for last in (30, 60):
            history = [{"loss": loss, "step": s} for s, loss in between(run, 1, last).items()]
            path = Path(name, f"checkpoint-{last}", "trainer_state.json")
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps({"log_history": history}, indent=2))
    assert "step 33" in compare("a", "b").root_cause.summary


@pytest.mark.parametrize("style", [plain, megatron, torchtitan, transformers])
def test_resumed_run_replaces_the_steps_that_it_did_again(style):
    good, bad = losses(), losses(parts_at=31)
    recovered = style(between(bad, 1, 40)) + style(between(good, 31, 60))
    assert parting(style(good), recovered) is None
    spoilt = style(between(good, 1, 40)) + style(between(bad, 31, 60))
    assert parting(style(good), spoilt) == 31
    assert any("resumed" in fix for fix in compared(style(good), spoilt).root_cause.fix)


def test_first_mean_after_a_resume_covers_fewer_steps():
    resumed = megatron(means(between(losses(), 26, 60), 10))
    assert parting(megatron(means(losses(), 10)), resumed) is None
    spoilt = megatron(means(between(losses(parts_at=26), 26, 60), 10))
    assert parting(megatron(means(losses(), 10)), spoilt) == 30


def test_shorter_run_agrees_and_is_a_gap():
    report = compared(plain(losses()), plain(between(losses(), 11, 40)))
    assert report.findings == ()
    assert report.scope == "loss at 30 shared steps, 11 to 40"
    assert [gap.summary for gap in report.gaps] == [
        "begins at step 11, and good.log at 1",
        "ends at step 40, while good.log goes on to 60",
    ]


def test_log_cut_inside_a_number_is_no_difference():
    assert parting(plain(losses()), plain(losses())[:-4]) is None
    assert parting(plain(losses()), plain(losses(parts_at=60)).rstrip()) == 60


@pytest.mark.parametrize("style", [plain, megatron, torchtitan, transformers, lightning])
def test_nan(style):
    broken = losses() | dict.fromkeys(range(50, 61), math.nan)
    assert parting(style(losses()), style(broken), rtol=0.5) == 50
    [finding] = compared(style(broken), style(broken)).findings
    assert (finding.cause, finding.severity) == ("data.non-finite", "warning")
    assert finding.summary.endswith("step 50")


@pytest.mark.parametrize("label", ["", "[rank{}]: ", "rank {} "])
@pytest.mark.parametrize("buffered", [False, True])
def test_each_rank_printing_its_own_loss_in_any_order(label, buffered):
    def log(odd_rank=None):
        lines = [
            (step // 20, rank, step, loss + rank + 0.5 * (rank == odd_rank and step >= 37))
            for step, loss in losses().items()
            for rank in random.sample(range(4), 4)
        ]
        return "".join(
            f"{label.format(rank)}step {step} loss {loss:.6f}" + "\n" * (step != 9 or rank != 1)
            for _, rank, step, loss in (sorted(lines) if buffered else lines)
        )

    random.seed(1)
    assert parting(log(), log()) is None
    assert parting(log(), log(odd_rank=2)) == 37
    context = compare("good.log", "bad.log").root_cause.context
    assert any(line.startswith("only rank 2 differs") for line in context) == bool(label)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: "".join(json.dumps({"log": line}) + "\n" for line in io.StringIO(text)),
    ],
)
def test_logs_as_they_are_saved(save):
    assert parting(torchtitan(losses()), save(torchtitan(losses(parts_at=37)))) == 37


def test_long_curves_are_thinned_but_exact_around_the_parting():
    bad = losses(20_000, parts_at=12_345)
    curve = compared(plain(losses(20_000)), plain(bad)).curves[1]
    points = dict(zip(curve.steps, curve.values, strict=True))
    assert len(points) < 600
    assert all(points[step] == round(bad[step], 6) for step in (1, *range(12_330, 12_360), 20_000))


def arguments(**values):
    return "".join(f"0:   {name} {'.' * (48 - len(name))} {v}\n" for name, v in values.items())


def changes(report):
    [listing] = [finding for finding in report.findings if finding.cause == "config.mismatch"]
    return listing.context


def test_known_bad_difference_comes_first_and_secrets_never():
    shared = "NVIDIA Release 25.04 (build 1)\n" + arguments(num_layers_per_virtual_pipeline_stage=2)
    good = "NCCL version 2.26.2+cuda12.8\n+ export CUDA_MODULE_LOADING=LAZY\n" + arguments(
        lr=0.1, save="/a", hf_token="hunter1", data="s3://me:hunter1@x", moe_token_dispatcher="A"
    )
    bad = "NCCL version 2.27.3+cuda12.8\n+ export CUDA_MODULE_LOADING=EAGER\n" + arguments(
        lr=0.2, save="/b", hf_token="hunter2", data="s3://me:hunter2@x", moe_token_dispatcher="B"
    )
    bad += "+ export TORCH_NCCL_AVOID_RECORD_STREAMS=1\n+ export VLLM_API_KEY=hunter2\n"
    report = compared(
        shared + good + megatron(losses()), shared + bad + megatron(losses(parts_at=3))
    )
    assert [line.split(":")[0] for line in changes(report)] == [
        "TORCH_NCCL_AVOID_RECORD_STREAMS",
        "CUDA_MODULE_LOADING",
        "lr",
        "moe_token_dispatcher",
        "nccl version",
        "save",
    ]
    assert report.findings[1].cause == "config.known-bug"
    assert "TORCH_NCCL_AVOID_RECORD_STREAMS" in report.root_cause.fix[0]
    assert "hunter" not in render_report(report, "json")


@pytest.mark.parametrize(
    ("good", "bad", "suspects"),
    [
        # The fault's summary names NCCL, whose version has no part in it.
        ("NCCL version 2.26.2\n", "NCCL version 2.27.3\nNCCL_DEBUG=INFOO\n", ["NCCL_DEBUG"]),
        ("NCCL_IB_HCA=mlx5\n", "NCCL_IB_HAC=mlx5\n", ["NCCL_IB_HAC", "NCCL_IB_HCA"]),
        (
            arguments(sequence_parallel=True, tensor_model_parallel_size=2, lr=1),
            arguments(sequence_parallel=True, tensor_model_parallel_size=1, lr=2),
            ["tensor_model_parallel_size"],
        ),
    ],
    ids=["value", "spelling", "flag"],
)
def test_only_the_changes_behind_a_fault_are_suspected(good, bad, suspects):
    listed = changes(compared(good + plain(losses()), bad + plain(losses())))
    assert [line.split(":")[0] for line in listed if "known to cause" in line] == suspects


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("[default0]:args TrainingArguments(\n[default0]:a=1,\n[default0]:seed=@,\n)\n", "seed"),
        ("INFO Namespace(betas=[0.9, 0.99], seed=@, f=<function f at 0x@f>)\n", "seed"),
        ("+ srun torchrun --nnodes 2 train.py --bf16 --random-seed @\n", "random_seed"),
        ("[2024-04-04 09:10:13,619] [INFO] [config.py:1001:print]   seed ...... @\n", "seed"),
        (
            '[rank0]:[titan] - INFO - Running with configs: {\n[rank0]:  "debug": {\n'
            '[rank0]:    "seed": @\n[rank0]:  }\n[rank0]:}\n',
            "debug.seed",
        ),
    ],
)
def test_arguments_as_each_framework_prints_them(template, name):
    good, bad = (template.replace("@", seed) + plain(losses()) for seed in "12")
    assert changes(compared(good, bad)) == (f"{name}: 1 in good.log, 2 in bad.log",)


@pytest.mark.parametrize(
    ("bad", "status", "words"),
    [
        (plain(losses()), 0, "no error found"),
        (plain(losses(parts_at=5)), 1, "error[data.diverged]"),
        ("starting\n", 2, "commsan run --fingerprint"),
        ("", 2, "is empty"),
        ("step 99 loss 1.0\n", 2, "no step in common (good.log has 1 to 60, stdin has 99 to 99)"),
    ],
    ids=["equal", "parted", "no curve", "empty", "no overlap"],
)
def test_command(bad, status, words):
    Path("good.log").write_text(plain(losses()))
    result = CliRunner().invoke(main, ["compare", "good.log", "-"], input=bad)
    assert result.exit_code == status
    assert words in result.output


_PIECES = [
    *("step 1 ", "step 20 ", "step 0 ", "epoch 2 ", "epoch 1 ", "loss ", "grad_norm ", "\n", "\r"),
    *(
        "1.5 ",
        "nan ",
        "1e999 ",
        "-1e308 ",
        "1e-999 ",
        "0 ",
        "[rank1]: ",
        "Training starts at step 1",
    ),
    *("{'loss': 1, 'epoch': 0.0}\n", "{'loss': 2, 'epoch': 9.5}\n", " 9%|#| 0/9 [", " 9%|#| 5/9 ["),
    *("iteration 0/ 9 | lm loss: ", "iteration 7/ 9 | lm loss: ", "Epoch 1: 5%|#| 2/0 [loss="),
    *("TrainingArguments(\nlogging_steps=5,\n", "Running with configs: {\n", "}\n", "Namespace("),
]
_LOGS = st.lists(st.sampled_from(_PIECES), max_size=30).map("".join)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(_LOGS, _LOGS)
def test_any_log_agrees_with_itself_and_parts_from_another_at_one_step_either_way(one, other):
    def outcome(good, bad):
        try:
            return parting(good, bad)
        except InputError:
            return None

    assert outcome(one, one) is None
    assert outcome(one, other) == outcome(other, one)
