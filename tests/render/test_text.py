import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sample_reports import MISMATCH, SEND, comparison, flood, pipeline, probed

from commsan import render_report
from commsan.model.finding import Evidence, Gap
from commsan.model.report import Group, Report
from commsan.model.strings import map_strings
from commsan.render.text import SCREEN_LINES, render_finding, render_text

COLOUR = re.compile(r"\x1b\[[\d;]*m")


def test_a_finding_reads_like_a_compiler_error():
    assert render_finding(MISMATCH, colour=False).splitlines() == [
        "error[p2p.dtype-mismatch]: rank 0 sends int64, rank 1 receives float32 (proven)",
        "  group mesh_pp (ranks 0-1, nccl), message 1 from rank 0 to rank 1",
        "",
        "  rank 0  send  int64[10]    80 bytes  train.py:26  dist.isend(tokens, 1)",
        "  rank 1  recv  float32[10]  40 bytes  train.py:36  dist.irecv(buffer, 0)",
        "",
        "  fix      Allocate the receive buffer with the sender's dtype.",
        "  fallout  ranks 2-511 wait for rank 1 in all_reduce #88",
    ]


def test_the_root_cause_comes_first():
    warning = replace(MISMATCH, severity="warning", cause="config.slow-path")
    assert render_report(Report(findings=(warning, MISMATCH))).startswith("error[p2p.dtype")


@pytest.mark.parametrize("width", [None, 80, 200])
@pytest.mark.parametrize("size", [16, 4096])
def test_any_world_fits_one_screen_and_counts_the_rest(size, width):
    text = render_text(flood(size), False, width)
    assert len(text.splitlines()) <= SCREEN_LINES
    (hidden,) = re.findall(r"([\d,]+)\s+gaps", text.partition("only in the JSON report")[2])
    assert int(hidden.replace(",", "")) + text.count("ends at byte") == size


def test_a_linter_lists_every_finding_with_its_fix():
    warnings = tuple(replace(MISMATCH, severity="warning", fix=(f"Fix {n}.",)) for n in range(20))
    text = render_report(Report(command="check", findings=warnings))
    assert all(f"Fix {n}." in text for n in range(20))


def test_wrapping_leaves_paths_and_commands_whole():
    command = "`commsan run --strict -- torchrun --nproc-per-node 4 train.py`"
    variables = "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL TORCH_NCCL_DUMP_ON_TIMEOUT=1"
    path = "/opt/some-very-long-folder" * 4 + "/train.py"
    finding = replace(
        MISMATCH,
        sites=(replace(SEND, file=path),),
        fix=(f"Run it once more as {command} and look.", f"Or else set {variables} first."),
    )
    lines = render_finding(finding, False, 60).splitlines()
    too_long = [line for line in lines if len(line) > 60]
    assert [line.strip() for line in too_long] == [f"at       {path}:26", command, variables]


@pytest.mark.parametrize("report", [pipeline(), comparison(), probed(), flood(16)])
def test_colour_changes_nothing_else(report):
    coloured = render_text(report, True, 90)
    assert COLOUR.search(coloured)
    assert COLOUR.sub("", coloured) == render_text(report, False, 90)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.text("\x1b[2J\x07\r\n\x9b\u202e\udc80\t`é a", min_size=1))
def test_text_from_a_job_never_controls_the_terminal(hostile):
    for report in pipeline(4), comparison(10), probed():
        text = render_report(map_strings(report, lambda text: text + hostile))
        assert text.replace("\n", "").isprintable()


def test_a_long_log_line_loses_its_prefixes_before_its_message():
    prefixes = "[default0]:[2025-10-14 16:27:59] gpu-node-0412:1549:1593 [0] net_socket.cc:563 " * 2
    line = f"{prefixes}NCCL WARN NET/Socket : message truncated{', and some advice' * 20}"
    finding = replace(MISMATCH, evidence=(Evidence(file="a.log", text=line),))
    assert "| ... NCCL WARN NET/Socket : message truncated" in render_finding(finding, False)


def test_a_quiet_report_says_what_it_examined_and_missed():
    gaps = tuple(Gap(file=f"rank{rank}.log", summary="is binary") for rank in range(3))
    assert render_report(Report(scope="4 files, 16 ranks", gaps=gaps)).splitlines() == [
        "no error found, 1 gap in the evidence (examined 4 files, 16 ranks)",
        "",
        "  gaps     rank0.log (like 2 other files) is binary",
    ]


def test_a_long_place_that_all_sides_share_is_shown_once():
    site = replace(SEND, file="/workspace/a-long-project-name/trainer/tensor_parallel.py")
    sides = tuple(replace(side, site=site) for side in MISMATCH.sides)
    text = render_finding(replace(MISMATCH, sides=sides, sites=(site,)), False, 80)
    assert text.count(f"{site.file}:26") == 1
    assert f"40 bytes\n  at       {site.file}:26\n" in text


def test_like_groups_are_one_row():
    assert re.search(r"mesh_pp +256 groups of 2, such as 0-1 +nccl", render_report(pipeline(512)))


def test_many_idle_groups_are_one_row_for_each_backend():
    idle = [Group(name=str(n), description=f"dim{n}", backends={"cpu": "gloo"}) for n in range(30)]
    busy = Group(name="30", description="pp", ranks=(0, 1), backends={"cuda": "nccl"}, ops=7)
    text = render_report(Report(command="run", groups=(*idle, busy)))
    assert [" ".join(line.split()) for line in text.splitlines()[2:]] == [
        "groups pp ranks 0-1 nccl 7 ops",
        "no traffic seen 30 groups gloo",
    ]


def test_values_around_the_parting_step():
    rows = [line.split() for line in render_report(comparison()).splitlines()[-5:]]
    assert [row[0] for row in rows] == ["98", "99", "100", "101", "102"]
    assert rows[2][1:] == ["1.8925", "1.8975", "<-", "first", "difference"]


def test_a_skipped_stage_is_not_shown_as_passed():
    assert re.search(r"skipped +CUDA IPC +no GPU", render_report(probed()))
