import re
from pathlib import Path

import pytest
from jobs import ROOT, marked_lines, only_error, sanitize

JOBS = Path(__file__).parent / "faulty_jobs.py"
THROUGH_TORCH = {"TORCH_DISTRIBUTED_USE_TORCHCOMMS": "1"}
ROUTES = ("direct", "mesh", "mixed")
UNTIL_STALLED = ("--stall-after", "2", "--stall-limit", "15")


def lines_of(finding):
    sites = [*finding["sites"], *filter(None, (side["site"] for side in finding["sides"]))]
    return {site["line"] for site in sites if site["file"] == str(JOBS)}


def marked(mark):
    (line,) = marked_lines(JOBS, mark)
    return line


def served(job):
    return {(group["description"], group["backends"]["cpu"]) for group in job.report["groups"]}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("size", "collective.shape-mismatch"),
        ("reduce_op", "collective.arg-mismatch"),
        ("collective", "collective.op-mismatch"),
    ],
)
def test_a_call_that_differs_is_named_by_either_route(launch, tmp_path, fault, cause, route):
    job = sanitize(launch(3, JOBS, fault, route), tmp_path)

    error = only_error(job, cause, [2])
    mark = "collective " * (fault == "collective") + ("mesh" if route == "mesh" else "direct")
    assert marked(mark) in lines_of(error)
    assert error["certainty"] == "proven"
    assert job.report["gaps"] == []


@pytest.mark.parametrize("route", ROUTES)
def test_an_absent_rank_is_shown_with_those_that_wait(launch, tmp_path, route):
    job = sanitize(launch(3, JOBS, "absent", route), tmp_path, *UNTIL_STALLED)

    error = only_error(job, "collective.missing-rank", [2])
    assert {marked("absent"), marked("direct" if route == "direct" else "mesh")} <= lines_of(error)
    assert "all_reduce #2" in error["summary"]


@pytest.mark.parametrize(
    ("fault", "size", "cause", "ranks", "words"),
    [
        ("root_in_split", 4, "collective.arg-mismatch", [1], "ranks 2-3 pass root 3"),
        ("message_dtype", 2, "p2p.dtype-mismatch", [0, 1], "int32"),
        ("crossed_waits", 2, "deadlock.cycle", [0, 1], "of group second"),
        ("raises", 2, "process.exception", [1], "bad sample"),
        ("times_out", 2, "collective.missing-rank", [1], "all_reduce #2"),
        ("late_for_new_comm", 2, "collective.missing-rank", [1], "main on torchcomms:gloo"),
        ("named_differently", 2, "group.creation-mismatch", [0, 1], "new_comm for world_1"),
        ("splits_in_another_order", 2, "group.creation-mismatch", [0, 1], "split for tp"),
        ("late_for_init", 2, "group.creation-mismatch", [1], "barrier"),
        ("left_out_of_nccls_split", 3, "collective.missing-rank", [2], "pair on torchcomms:ncclx"),
        ("absent_behind_a_queue", 3, "collective.missing-rank", [2], "all_reduce #1"),
    ],
)
def test_names_the_cause_and_the_line(launch, tmp_path, fault, size, cause, ranks, words):
    job = sanitize(launch(size, JOBS, fault), tmp_path, *UNTIL_STALLED)

    error = only_error(job, cause, ranks)
    assert marked(fault) in lines_of(error)
    assert words in error["summary"]


def test_a_direct_call_on_torchs_own_communicator_is_matched(launch, tmp_path):
    job = sanitize(launch(3, JOBS, "through_torchs_own"), tmp_path, env=THROUGH_TORCH)

    assert marked("through_torchs_own") in lines_of(only_error(job, "collective.arg-mismatch", [2]))


@pytest.mark.parametrize(
    ("fault", "env", "making", "groups"),
    [
        ("late_for_second_dimension", {}, "tp", {("default_pg", "gloo")}),
        ("late_for_torchs_mesh", THROUGH_TORCH, "mesh_dp", {("default_pg", "torchcomms:gloo")}),
    ],
)
def test_a_half_built_mesh_shows_what_serves_it(launch, tmp_path, fault, env, making, groups):
    job = sanitize(launch(4, JOBS, fault), tmp_path, *UNTIL_STALLED, env=env)

    error = only_error(job, "collective.missing-rank", [3])
    assert marked(fault) in lines_of(error)
    assert f"for {making} on torchcomms:gloo" in error["summary"]
    assert {*groups, (making, "torchcomms:gloo")} <= served(job)


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("splits_after_other_splits", "a part in each split"),
        ("barrier_after_some_messages", "messages included"),
    ],
)
def test_gloos_counting_is_not_blamed_on_the_network(launch, tmp_path, fault, advice):
    job = sanitize(launch(3 if "barrier" in fault else 2, JOBS, fault), tmp_path, *UNTIL_STALLED)

    assert advice in only_error(job, "timeout.unexplained", [])["fix"][0]


def test_the_manual_shows_real_output(launch, tmp_path):
    page = (ROOT / "docs" / "walkthroughs.md").read_text()
    (shown,) = re.findall(r"(?s)examples/torchcomms_mesh.py\n(.*?)```", page)

    job = sanitize(launch(4, ROOT / "examples" / "torchcomms_mesh.py"), tmp_path, *UNTIL_STALLED)

    def plain(text):
        """Any of the groups may be a row's example."""
        return " ".join(re.sub(r"such as [\d, -]+", "", text.replace(f"{ROOT}/", "")).split())

    for line in set(shown.splitlines()) - {"..."}:
        assert plain(line) in plain(job.stderr), job.stderr
