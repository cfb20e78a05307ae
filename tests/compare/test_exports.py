"""CSV and JSON from W&B, MLflow and CSV loggers."""

import csv
import io
import json
import math
import random
from pathlib import Path

import pytest
from click.testing import CliRunner
from curves import between, compared, losses, parting, parting_step, plain
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan import InputError, compare
from commsan.cli import main

START = 1_700_000_000


def table(rows, **dialect):
    text = io.StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text, columns, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def panel(spread=0.0, axis="Step", **runs):
    rows = {}
    for name, run in runs.items():
        for step, loss in run.items():
            ends = {"": loss, "__MIN": loss - spread, "__MAX": loss + spread if spread else loss}
            cells = {f"{name} - train/loss{end}": value for end, value in ends.items()}
            rows.setdefault(step, {axis: step}).update(cells)
    return table(list(rows.values()), quoting=csv.QUOTE_ALL).rstrip()


def history(run, evaluate_every=7):
    """Each evaluation has a row of its own, and so moves W&B's step."""
    rows = []
    for step, loss in run.items():
        rows.append({"train/loss": loss, "train/global_step": step})
        if step % evaluate_every == 0:
            rows.append({"eval/loss": 9.0 + len(run), "train/global_step": step})
    return [row | {"_step": n, "_timestamp": START + n / 2} for n, row in enumerate(rows)]


def padded(rows):
    return [{"train/loss": math.nan, "eval/loss": math.nan} | row for row in rows]


def mlflow(run, start=START, run_id="f00"):
    return [
        {"run_id": run_id, "key": key, "value": value, "step": s, "timestamp": 1000 * (start + s)}
        for key in ("eval_loss", "loss")
        for s, loss in run.items()
        for value in [loss if key == "loss" else 9.0]
    ]


def mlflow_chart(run, name="able-owl", run_id="f00"):
    return [
        {
            "Run": name,
            "Run ID": run_id,
            "metric": "loss",
            "step": step,
            "timestamp": 1,
            "value": loss,
        }
        for step, loss in run.items()
    ]


def lightning(run):
    rows = [{"epoch": s // 25, "step": s, "train_loss_step": loss} for s, loss in run.items()]
    return [*rows, {"epoch": 2, "step": 60, "train_loss_epoch": 3.0, "val_loss": 1.0}]


def by_epoch(run):
    return [{"epoch": s // 25, "batch": s % 25, "loss": loss} for s, loss in run.items()]


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


FORMS = {
    "panel": lambda run: panel(**{"a - b": run}),
    "history csv": lambda run: table(history(run)),
    "history lines": lambda run: json_lines(history(run)),
    "history list": lambda run: json.dumps(history(run), indent=1),
    "data frame": lambda run: json_lines(padded(history(run))),
    "mlflow csv": lambda run: table(shuffled(mlflow(run))),
    "mlflow chart": lambda run: table(mlflow_chart(run)),
    "mlflow lines": lambda run: json_lines(mlflow(run)),
    "mlflow answer": lambda run: json.dumps({"metrics": mlflow(run)}),
    "lightning": lambda run: table(lightning(run)),
    "by epoch": lambda run: table(by_epoch(run)),
    "newest first": lambda run: table(history(run)[::-1]),
    "tabs and a title": lambda run: "Run 7\n\n" + table(history(run), delimiter="\t"),
    "decimal commas": lambda run: table(history(run), delimiter=";").replace(".", ","),
    "utf-16": lambda run: table(history(run)).encode("utf-16"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_agrees_with_the_log_and_parts_at_the_right_step(form):
    export = FORMS[form]
    report = compared(plain(losses()), export(losses()))
    assert (report.findings, report.gaps) == ((), ())
    assert report.scope.startswith("loss at 60 shared steps, 1 to 60")
    assert report.curves[1].values == tuple(losses().values())
    assert parting(export(losses()), export(losses(parts_at=37))) == 37


@pytest.mark.parametrize("form", ["panel", "history lines", "data frame", "mlflow csv"])
@pytest.mark.parametrize("first", [1, 50])
def test_a_real_nan_is_no_empty_cell(form, first):
    broken = losses() | dict.fromkeys(range(first, 61), math.nan)
    assert parting(FORMS[form](losses()), FORMS[form](broken)) == first


def test_the_trainers_step_is_preferred_and_wandbs_own_is_doubted():
    good = json_lines(history(losses(), 7))
    assert compared(good, json_lines(history(losses(), 3))).findings == ()
    assert compared(good, json_lines(history(losses(parts_at=9)))).root_cause.certainty == "proven"
    root = compared(panel(a=losses()), panel(a=losses(parts_at=9))).root_cause
    assert root.certainty == "likely" and "count calls of log()" in root.context[-1]


@pytest.mark.parametrize(
    ("export", "one", "other"),
    [
        (panel(**{"base": losses(), "try #2": losses(50, parts_at=37)}), "base", "try #2"),
        (table(mlflow(losses()) + mlflow(losses(parts_at=37), run_id="b")), "f00", "b"),
        (table(mlflow_chart(losses()) + mlflow_chart(losses(parts_at=37), run_id="b")), "f00", "b"),
        (panel(a=losses(), b=losses(parts_at=37)).replace("b - ", "a - "), "a", "a:2"),
    ],
    ids=["panel", "mlflow", "one name in mlflow", "one name in a panel"],
)
def test_an_export_of_several_runs_needs_a_choice(export, one, other):
    Path("all.csv").write_text(export)
    choice = f"Choose one of {one}, {other}, as in 'all.csv#{one}'"
    with pytest.raises(InputError, match=f"^all.csv holds 2 runs. {choice}$"):
        compare("all.csv", "all.csv")
    with pytest.raises(InputError, match=f"holds no run called z. {choice}$"):
        compare(f"all.csv#{one}", "all.csv#z")
    assert parting_step(compare(f"all.csv#{one}", f"all.csv#{other}")) == 37


def test_wandbs_buckets_are_compared_only_with_the_same_buckets():
    def buckets(run, size=2):
        return panel(0.5, a={step: run[step] + 0.1 for step in run if step % size == 0})

    shorter = buckets(between(losses(parts_at=40), 1, 40))
    assert compared(buckets(losses()), shorter).findings == ()
    assert parting(buckets(losses()), buckets(losses(parts_at=33))) == 34
    for other in (plain(losses()), buckets(losses(), 3)):
        with pytest.raises(InputError, match=r"means that W&B took.*scan_history"):
            compared(buckets(losses()), other)


def test_a_few_averaged_rows_are_left_out():
    export = panel(a=losses()).split("\n")
    export[30] = '"30","5.0","1.0","9.0"'
    report = compared(plain(losses()), "\n".join(export))
    assert report.findings == () and "1 value that W&B averaged" in report.gaps[0].summary


def test_mlflow_keeps_both_tries_of_a_step_and_the_later_counts():
    rows = mlflow(between(losses(parts_at=31), 1, 40)) + mlflow(
        between(losses(), 31, 60), 2 * START
    )
    report = compared(plain(losses()), table(sorted(rows, key=lambda row: row["step"])))
    assert (report.findings, report.gaps) == ((), ())


def test_mlflows_own_folder():
    for run_id, run in (("a" * 32, losses()), ("b" * 32, losses(parts_at=37))):
        path = Path("mlruns/0", run_id, "metrics/train/loss")
        path.parent.mkdir(parents=True)
        path.write_text(plain(run, f"{START}000 {{loss}} {{step}}\n"))
    assert parting_step(compare(f"mlruns/0/{'a' * 32}", f"mlruns#{'b' * 32}")) == 37


def test_tensorboards_download_has_its_tag_in_its_name():
    rows = [{"Wall time": START + s, "Step": s, "Value": loss} for s, loss in losses().items()]
    assert compared(table(rows), table(rows), "-tag-train_loss.csv").findings == ()
    with pytest.raises(InputError, match="It has Value; name the loss with --loss"):
        compared(table(rows), table(rows), ".csv")
    result = CliRunner().invoke(main, ["compare", "good.csv", "bad.csv", "--loss", "Value"])
    assert result.exit_code == 0 and "60 shared steps" in result.output


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("61,oops", "line 62 has 'oops' for a number"),
        ("total,2.0", "line 62 has 'total' for a step"),
        ('61,"2,104"', "comma may mark thousands or decimals"),
        ("61,2,104", "line 62 is not a whole row"),
        (",2.0", "line 62 has a loss but no step"),
    ],
)
def test_a_bad_row_is_a_gap_that_names_it(row, words):
    export = "step,loss\n" + plain(losses(), "{step},{loss}\n") + row + "\n"
    report = compared(plain(losses()), export)
    assert report.findings == () and words in report.gaps[0].summary


def test_a_panel_over_time_says_that_it_has_no_step():
    with pytest.raises(InputError, match="has a train/loss but no step"):
        compared(plain(losses()), panel(axis="Relative Time (Process)", a=losses()))


@pytest.mark.parametrize(
    "start", ["logging: epoch, step, loss\n", "step | loss | lr\n", '{"step": 0, "value": 1}\n']
)
def test_a_log_that_only_begins_like_a_table_is_a_log(start):
    assert parting(start + plain(losses()), start + plain(losses(parts_at=37))) == 37


_SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)
_RUNS = st.dictionaries(st.integers(0, 10**9), st.floats(-1e30, 1e30), min_size=1, max_size=8)
_ANY_ORDER = st.sampled_from(["panel", "history csv", "history lines", "mlflow csv"])


@_SEEDED
@given(_RUNS, _ANY_ORDER)
def test_any_curve_is_read_exactly(run, form):
    curve = compared(FORMS[form](run), FORMS[form](run)).curves[0]
    assert list(zip(curve.steps, curve.values, strict=True)) == sorted(run.items())


@_SEEDED
@given(st.integers(1, 200), st.sampled_from(["panel", "history lines", "mlflow chart", "by epoch"]))
def test_a_cut_file_is_never_a_difference(cut, form):
    whole = FORMS[form](losses(20))
    assert compared(whole, whole[:-cut]).findings == ()


_PIECES = [",", ",", ";", "\n", "\n", '"', "1", "2.5", "nan", "1e999", "-1", "9" * 20, "loss", "\0"]
_HEADERS = ["step,loss,epoch,timestamp,rank\n", "key,value,step\n", '{"_step": 1, "loss": ']


@settings(_SEEDED, max_examples=300)
@given(st.sampled_from(_HEADERS), st.lists(st.sampled_from(_PIECES), max_size=30))
def test_any_table_agrees_with_itself_or_is_refused_by_name(header, pieces):
    export = header + "".join(pieces)
    try:
        assert compared(export, export, ".csv").root_cause is None
    except InputError as refusal:
        assert "good.csv" in str(refusal)
