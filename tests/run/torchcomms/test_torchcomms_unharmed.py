from pathlib import Path

import pytest
from jobs import assert_unharmed, execute, sanitize

JOBS = Path(__file__).parent / "correct_jobs.py"
GLOO = "torchcomms:gloo"
# The ranks, the functions, the variables, and some of the groups: their backend, calls and timeout.
CASES = {
    "direct": (
        4,
        "every_call handles refusals splits classes_and_hooks",
        {},
        {
            ("every_call", (0, 1, 2, 3)): (GLOO, 46, 600),
            ("refusals", (0, 1, 2, 3)): (GLOO, 1, 600),
            ("splits", (0, 1, 2, 3)): (GLOO, 0, 700),
            ("backwards", (3, 2, 1, 0)): (GLOO, 0, 800),
            ("pair", (3, 2)): (GLOO, 1, 600),
            ("some", (0, 3)): (GLOO, 1, 600),
        },
    ),
    "mesh": (4, "mesh", {}, {("tp", (2, 3)): (GLOO, 80, 600), ("dp", (1, 3)): (GLOO, 7, 600)}),
    "mesh after init": (
        4,
        "init mesh",
        {},
        {("tp", (0, 1)): (GLOO, 80, 600), ("default_pg", (0, 1, 2, 3)): ("gloo", 0, 1800)},
    ),
    "init in between": (
        2,
        "compiled init_in_between",
        {},
        {
            ("compiled", (0, 1)): (GLOO, 6, 600),
            ("early", (0, 1)): (GLOO, 2, 600),
            ("default_pg", (0, 1)): ("gloo", 1, 1800),
        },
    ),
    "one graph": (
        2,
        "in_one_graph",
        {"TORCHCOMMS_PATCH_FOR_COMPILE": "1"},
        {("in_one_graph", (0, 1)): (GLOO, 3, 600)},
    ),
    "through torch": (
        3,
        "through_torch",
        {"TORCH_DISTRIBUTED_USE_TORCHCOMMS": "1"},
        {("default_pg", (0, 1, 2)): (GLOO, 2, 900), ("pair", (0, 1)): (GLOO, 1, 600)},
    ),
    "only installed": (2, "init", {}, {("default_pg", (0, 1)): ("gloo", 0, 1800)}),
    "like ncclx": (4, "nccls_splits", {}, {("world", (0, 1, 2, 3)): ("torchcomms:ncclx", 0, 600)}),
}


def results(folder):
    return {path.name: path.read_text() for path in folder.glob("rank*.json")}


def groups_of(job):
    return {
        (each["description"], tuple(each["ranks"])): (
            each["backends"]["cpu"],
            each["ops"],
            each["timeout_s"],
        )
        for each in job.report["groups"]
    }


@pytest.mark.parametrize("name", CASES)
def test_a_correct_job_is_quiet_counted_once_and_unchanged(launch, tmp_path, name):
    size, functions, env, groups = CASES[name]
    plain = execute(launch(size, JOBS, *functions.split()), tmp_path / "plain", env)
    assert plain.status == 0, plain.stderr
    assert len(results(tmp_path / "plain")) == size

    for recorder in ("python", "native"):
        command, folder = launch(size, JOBS, *functions.split()), tmp_path / recorder
        job = sanitize(command, folder, "--recorder", recorder, env=env)

        assert_unharmed(job)
        assert job.report["gaps"] == []
        assert results(folder) == results(tmp_path / "plain")
        assert groups.items() <= groups_of(job).items()


@pytest.mark.parametrize(
    ("function", "flags", "gap", "ranks"),
    [
        ("window", (), "one-sided windows", [0, 1, 2]),
        ("device_transport", (), "device transport", [0, 1, 2]),
        ("backend_object", (), "straight to a backend object", [0, 1, 2]),
        ("ranks_of_its_own", (), "whose ranks are not known", [0, 1, 2]),
        ("renumbered", (), "whose ranks are not known", [1, 2]),
        ("outlives_its_world", (), "outlived its world", [0, 1, 2]),
        ("handles", ("--fingerprint", "--strict"), "not watched or fingerprinted", [0, 1, 2]),
    ],
)
def test_what_is_used_and_not_followed_is_a_gap(launch, tmp_path, function, flags, gap, ranks):
    job = sanitize(launch(3, JOBS, function), tmp_path, *flags)

    assert_unharmed(job)
    assert [each["ranks"] for each in job.report["gaps"] if gap in each["summary"]] == [ranks]


def test_a_timeout_that_torch_does_not_pass_on_is_reported(launch, tmp_path):
    job = sanitize(launch(2, JOBS, "ignored_timeout"), tmp_path)

    assert_unharmed(job, "backend.timeout-ignored")
    assert groups_of(job)["dp", (0, 1)] == (GLOO, 1, 600)
