"""A log that was wrapped, turned, filtered or exported gives the verdict of the log itself."""

import contextlib
import io
import json
import random
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import ROOT
from log_forms import (
    EXPORTS,
    RECORDS,
    fold,
    fold_at_spaces,
    joined,
    json_lines,
    logged,
    numbered,
    padded_terminal,
    tac,
    terminal,
)
from log_forms import table as csv_table
from logged import LOST, OOM, STEPS, agent_failure, init, prefixed, table, timeout, traceback

import commsan
from commsan.knowledge.signatures.catalogue import SIGNATURES
from commsan.readers.logs import text as text_module
from commsan.readers.logs.forms import documents, order
from commsan.readers.logs.forms.restore import Restored
from commsan.readers.source import Source

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=60)
FAULT = "KeyError: 'no such column in this shard of the data set, although its schema lists it'"
JOB = (
    init(2, 8)
    + STEPS
    + traceback(FAULT, 5)
    + traceback(LOST, 2, line=27)
    + timeout(3)
    + agent_failure(1, 1)
)
KILLED = traceback(LOST, 0) + agent_failure(1, -9) + table(1, 1, -9)


@pytest.fixture(scope="module")
def diagnose(tmp_path_factory):
    path = tmp_path_factory.mktemp("forms") / "job.txt"

    def run(text):
        path.write_bytes(text.encode())
        return commsan.diagnose(path)

    return run


def pieces(text):
    data = text.encode()
    return list(Restored(Source("job.log", data[:8192], io.BytesIO(data))))


def restored(text):
    return b"".join(piece.text for piece in pieces(text)).decode()


def answer(report):
    root = report.root_cause
    return root.cause, root.ranks, root.summary, root.sites, root.fallout


def cited(report, text):
    evidence = report.root_cause.evidence[0]
    assert evidence.file.endswith("job.txt")
    return text.split("\n")[evidence.line - 1]


def gaps(report):
    return " ".join(gap.summary for gap in report.gaps)


@QUICK
@given(
    st.sampled_from([fold, fold_at_spaces, terminal, padded_terminal]),
    st.integers(50, 190),
    st.sampled_from([JOB, KILLED, prefixed("[pod/train-0/main] ", JOB)]),
)
def test_wrapping_at_any_width_changes_nothing(diagnose, wrap, width, log):
    assert answer(diagnose(wrap(log, width))) == answer(diagnose(log))


@pytest.mark.parametrize("wrap", [fold, fold_at_spaces, terminal])
def test_a_wrapped_line_is_cited_where_it_starts(diagnose, wrap):
    text = wrap(JOB, 60)
    assert cited(diagnose(text), text).startswith("[rank5]: KeyError")


def test_a_mail_programs_wrapping_is_undone(diagnose):
    text = joined(row for line in JOB.splitlines() for row in textwrap.wrap(line, 72))
    assert answer(diagnose(text)) == answer(diagnose(JOB))


def test_fold_counts_colours_and_bytes():
    log = prefixed("\x1b[31m", JOB.replace("step", "étape")).encode()
    rows = [line[at : at + 80] for line in log.splitlines() for at in range(0, len(line), 80)]
    data = b"\n".join(rows) + b"\n"
    (piece,) = Restored(Source("job.log", data[:8192], io.BytesIO(data)))
    assert piece.text.decode() == JOB.replace("step", "étape")


def test_wrapping_may_show_only_at_the_end_of_a_long_log(diagnose, monkeypatch):
    monkeypatch.setattr(text_module, "CHUNK_BYTES", 4000)
    text = fold("loading a shard\n" * 2000 + JOB, 70)
    report = diagnose(text)
    assert report.root_cause.summary.endswith(FAULT)
    assert cited(report, text).startswith("[rank5]: KeyError")


def stamped(messages, step_ms=700):
    return [f"{record.iso} {record.message}" for record in logged(messages, step_ms)]


@pytest.mark.parametrize("log", [JOB, KILLED, joined(stamped(JOB.splitlines()))])
def test_a_log_may_have_its_newest_line_first(diagnose, log):
    assert restored(tac(log)) == log
    report = diagnose(tac(log))
    assert cited(report, tac(log)).strip() == report.root_cause.evidence[0].text


def test_times_or_steps_alone_show_the_order():
    for log in (joined(stamped(["begin", "load", "warm up", OOM], 60_000)), f"{STEPS}{OOM}\n"):
        assert restored(tac(log)) == log


def test_the_lines_of_one_record_keep_their_order():
    records = stamped([*STEPS.splitlines(), f"failed\n{traceback(OOM)}".rstrip(), "bye"], 9000)
    assert restored(joined(reversed(records))) == joined(records)


def test_a_turned_log_that_is_too_long_keeps_its_newest_lines(diagnose, monkeypatch):
    monkeypatch.setattr(order, "MAX_HELD_BYTES", 20_000)
    report = diagnose(tac("loading a shard\n" * 500 + JOB))
    assert report.root_cause.ranks == (5,)
    assert "too long to put in order" in gaps(report)


@pytest.mark.parametrize(
    "form", ["{}:", "{:6}\t", "{:7} ", "logs/job.out:{}:", "\x1b[32m{}\x1b[m\x1b[36m:\x1b[m"]
)
def test_line_numbers_are_no_ranks_and_a_whole_log_has_no_gap(diagnose, form):
    text = numbered(JOB, form)
    report = diagnose(text)
    assert answer(report) == answer(diagnose(JOB))
    assert "KeyError" in cited(report, text)
    assert report.gaps == diagnose(JOB).gaps


def grep(text, path, numbers, around=4):
    lines = text.splitlines()
    hits = [at for at, line in enumerate(lines) if "Error" in line or "Init" in line]
    shown = [at for at in range(len(lines)) if any(abs(at - hit) <= around for hit in hits)]
    out = []
    for at in shown:
        mark = ":" if at in hits else "-"
        out += ["--"] * bool(out and at - 1 not in shown)
        out.append(f"{path}{mark}" * bool(path) + f"{at + 1}{mark}" * numbers + lines[at])
    return joined(out)


@pytest.mark.parametrize("path", ["", "job.log", "./my logs/run-2-a/slurm-12.out"])
@pytest.mark.parametrize("numbers", [True, False])
def test_greps_output_gives_the_answer_and_a_gap(diagnose, path, numbers):
    text = grep(JOB, path, numbers)
    report = diagnose(text)
    root = report.root_cause
    assert (root.ranks, root.sites[0].line, root.certainty) == ((5,), 26, "likely")
    assert "KeyError" in cited(report, text)
    assert "filtered" in gaps(report)


@pytest.mark.parametrize("headings", [False, True])
def test_each_file_in_greps_output_keeps_its_rank(diagnose, headings):
    files = {"logs/rank0.log": traceback(LOST), "logs/rank6.log": traceback(OOM)}
    parts = [
        f"{name}\n{grep(log, '', True)}\n" if headings else grep(log, name, True)
        for name, log in files.items()
    ]
    root = diagnose("".join(parts)).root_cause
    assert (root.cause, root.ranks) == ("process.device-oom", (6,))
    assert "logged in logs/rank6.log" in root.context


@pytest.mark.parametrize(
    "twice",
    [
        lambda log: fold(numbered(log, "{}:"), 80),
        lambda log: numbered(fold(log, 80), "{:6}\t"),
        lambda log: fold(tac(log), 80),
        lambda log: numbered(tac(log), "{}:"),
        lambda log: tac(numbered(log, "{}:")),
        lambda log: numbered(EXPORTS["google lines"](logged(log.splitlines())[::-1]), "{}:"),
    ],
)
def test_one_form_may_lie_over_another(diagnose, twice):
    assert answer(diagnose(twice(JOB))) == answer(diagnose(JOB))


BY_LINE = JOB.splitlines()
BY_EVENT = [*STEPS.splitlines(), traceback(FAULT, 5), traceback(LOST, 2, line=27), timeout(3)]


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_gives_the_answer_in_either_order(diagnose, export):
    for messages in (BY_LINE, BY_EVENT):
        expected = answer(diagnose(joined(message.rstrip() for message in messages)))
        for records in (logged(messages), logged(messages)[::-1]):
            text = EXPORTS[export](records)
            report = diagnose(text)
            assert answer(report) == expected
            assert "KeyError" in cited(report, text)
            assert report.root_cause.hosts == (() if "cloudwatch" in export else ("gpu-07",))


@QUICK
@given(st.sampled_from([name for name in EXPORTS if "csv" in name]), st.integers(0, 1000))
def test_an_export_in_no_order_is_sorted(export, seed):
    records = logged(BY_LINE, step_ms=4000)
    expected = restored(EXPORTS[export](records))
    random.Random(seed).shuffle(records)
    assert restored(EXPORTS[export](records)) == expected


@pytest.mark.parametrize("ties_turned", [False, True])
def test_lines_of_one_instant_are_put_upright(ties_turned):
    lines = traceback(OOM).splitlines()
    steps = logged([*STEPS.splitlines(), ""])
    last = [steps[-1]._replace(message=line) for line in lines]
    records = [*(last[::-1] if ties_turned else last), *steps[-2::-1]]
    assert restored(EXPORTS["cloudwatch csv"](records)) == STEPS + traceback(OOM)


@pytest.mark.parametrize("export", ["cloudwatch csv", "cloudwatch answer", "splunk lines"])
def test_interleaved_streams_keep_their_own_frames(diagnose, export):
    one = logged(traceback(OOM).splitlines(), stream="job/rank4")
    other = logged(traceback(LOST, line=27).splitlines(), stream="job/rank0")
    records = [record for pair in zip(one, other, strict=True) for record in pair]
    root = diagnose(EXPORTS[export](records)).root_cause
    assert (root.ranks, root.sites[0].line) == ((4,), 26)
    assert "logged in job/rank4" in root.context


@pytest.mark.parametrize(
    "fields",
    [
        {"resource": {"labels": {"pod_name": "train-3"}}},
        {"kubernetes": {"pod": {"name": "train-3"}}},
        {"tags": ["env:a", "pod_name:train-3"]},
        {"fields": {"kubernetes.pod.name": ["train-3"]}},
        {"PodName": "train-3"},
    ],
)
def test_a_records_pod_is_kept(diagnose, fields):
    text = json.dumps([{"timestamp": "2026-01-05T10:00:00Z", "message": OOM, **fields}])
    assert diagnose(text).root_cause.pods == ("train-3",)


def test_an_export_is_read_in_pieces(diagnose, monkeypatch):
    monkeypatch.setattr(text_module, "CHUNK_BYTES", 3000)
    records = logged(["étape " * 20] * 2000 + BY_LINE, step_ms=1)
    for export in ("google array", "loki pretty answer", "splunk csv"):
        text = EXPORTS[export](records)
        assert "KeyError" in cited(diagnose(text), text)
        assert "\ufffd" not in restored(text)


def test_an_export_that_is_cut_short_is_read_up_to_the_cut(diagnose):
    report = diagnose(EXPORTS["google pretty array"](logged(BY_LINE))[:-100])
    assert report.root_cause.ranks == (5,)
    assert "is cut short at line" in gaps(report)


def test_a_record_past_the_limit_is_refused(diagnose, monkeypatch):
    monkeypatch.setattr(documents, "MAX_RECORD_BYTES", 1 << 20)
    records = logged([OOM, "x" * (9 << 20)])
    assert "1 MiB, which is the limit" in gaps(diagnose(EXPORTS["google array"](records)))


def test_an_export_with_no_known_field_says_so(diagnose):
    rows = [(record.iso, record.message) for record in logged(BY_LINE)]
    as_json = json.dumps([{"time": time, "zeile": line} for time, line in rows])
    for text in (csv_table(("time", "zeile"), rows), as_json):
        assert "no field for the message" in gaps(diagnose(text))


@pytest.mark.parametrize("rows", ["", "1767657590000,\n"])
def test_an_export_with_no_messages_is_refused(diagnose, rows):
    with pytest.raises(commsan.InputError, match=r"job\.txt holds no lines"):
        diagnose(f"timestamp,message\n{rows}")


CLEAN = {
    "job": JOB,
    "srun's labels in order": f"1: {LOST}\n2: {OOM}\n3: {LOST}\n",
    "a clock first": f"09:59:58 start\n10:00:01 {OOM}\n",
    "a date first": f"2026-01-05 10:00:01 {OOM}\n",
    "warnings of a source file": "/job/train.py:12: UserWarning: slow\n/job/train.py:40: odd\n",
    "nodes end to end": joined(stamped(BY_LINE, 9000) * 3),
    "ranks out of order": joined(reversed(stamped([timeout(r).split("\n")[0] for r in range(4)]))),
    "one message on every rank": f"{OOM}\n" * 8,
    "a table": joined(f"| {name:<40} |" for name in ("loss", "gradient norm", "learning rate")),
    "lines that were truncated": joined(line[:60] for line in JOB.splitlines()),
    "syslog": "2026-01-05T10:00:00.123456+00:00 gpu-07 kernel: eth0: link up\n",
    "a countdown": joined(f"denoising step {step}" for step in range(50, 0, -1)),
    "metrics": "time,step,loss\n10:00:01,1,2.5\n10:00:02,2,2.4\n",
    "a data set": json.dumps([{"text": "a"}, {"text": "b"}], indent=1),
    **{path.name: path.read_text() for path in (ROOT / "examples").rglob("*.log")},
}


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_log_is_left_alone(name):
    assert pieces(CLEAN[name]) == [(CLEAN[name].encode(), "", None)]


def test_no_signatures_example_is_taken_for_another_form():
    texts = [f"{each.example}\n" for each in SIGNATURES]
    assert [text for text in texts if pieces(text)[0].numbers is not None] == []


@QUICK
@given(st.integers(0, len(BY_LINE)), st.integers(1, len(BY_LINE)))
def test_any_excerpt_of_a_clean_log_is_left_alone(start, length):
    text = joined(["begin", *BY_LINE[start : start + length]])
    assert restored(text) == text


@QUICK
@given(st.sampled_from(sorted(EXPORTS)), st.data())
def test_a_damaged_export_gives_a_report_or_an_error(diagnose, export, data):
    text = EXPORTS[export](logged(BY_EVENT))
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(st.text('{}[]",:\n\r\\0 ')) + text[start + 40 :]
    with contextlib.suppress(commsan.InputError):
        lines = [each.line for finding in diagnose(text).findings for each in finding.evidence]
        assert all(1 <= line <= text.count("\n") + text.count("\r") + 1 for line in lines)


def test_records_in_order_keep_their_line_numbers():
    (piece,) = pieces(json_lines(map(RECORDS["google"], logged(BY_EVENT))))
    assert (piece.numbers, piece.text.count(b"\n")) == (None, len(BY_EVENT))


@pytest.mark.parametrize(
    "line",
    [
        "EVENTS\t{r.ms}\t{r.message}\t{r.ms}",
        "EVENTS\t{r.ms}{r.ms}\t{r.ms}\tjob/node-1\t{r.message}\t{r.ms}",
        "{r.ms}\t{r.iso}\t{r.message}",
    ],
)
def test_a_listing_with_tabs_is_read(line):
    assert restored(joined(line.format(r=r) for r in logged(BY_LINE)[::-1])) == JOB


@pytest.mark.parametrize("newest_first", [False, True])
def test_streams_that_are_listed_in_turn_are_merged_by_time(newest_first):
    records = logged(BY_LINE)
    order_of_each = -1 if newest_first else 1
    listed = records[11:][::order_of_each] + records[:11][::order_of_each]
    assert restored(EXPORTS["cloudwatch answer"](listed)) == JOB


def test_an_export_that_is_oldest_first_has_no_limit(monkeypatch):
    monkeypatch.setattr(order, "MAX_HELD_BYTES", 2000)
    assert restored(EXPORTS["cloudwatch csv"](logged(BY_LINE))) == JOB


def test_a_log_that_only_starts_with_json_loses_no_line():
    text = json.dumps({"time": "2026-01-05T10:00:00Z", "message": "start"}, indent=1) + f"\n{JOB}"
    assert restored(text) == text


def test_gclouds_default_format_says_what_to_export(diagnose):
    report = diagnose(f"---\ninsertId: a1\ntextPayload: '{OOM}'\n")
    assert "--format=json" in report.gaps[0].remedy


def test_the_host_that_read_slurms_file_is_not_blamed(diagnose):
    records = logged(prefixed("1: ", traceback(OOM, 9)).splitlines(), host="login01")
    root = diagnose(EXPORTS["splunk csv"](records)).root_cause
    assert (root.ranks, root.hosts) == ((9,), ())


def test_a_crashs_stacks_show_the_order():
    stack = 'Thread 0x7f (most recent call first):\n  File "/job/train.py", line 9 in main\n\n'
    log = f"Fatal Python error: Segmentation fault\n\n{stack * 3}"
    assert (restored(log), restored(tac(log))) == (log, log)
