"""Real ranks that part at a branch: the finding leads with it, live, later and from dumps."""

import ast
import shutil
from pathlib import Path

import msgspec
import pytest
from fault_suite import GPU_LIMIT, ON_GPU, UNTIL_ALL_STALL, at_once
from jobs import execute, marked_lines, sanitize

import commsan

HERE = Path(__file__).parent
SCRIPT = HERE / "split_ranks.py"
OUT_OF_STEP, MISSING, UNMATCHED = (
    "collective.op-mismatch",
    "collective.missing-rank",
    "p2p.unmatched",
)
# The number of ranks, the cause, and the ranks at fault.
SPLITS = {
    "rank_only_if": (2, OUT_OF_STEP, [0]),
    "nested_ifs": (3, OUT_OF_STEP, [1]),
    "early_return": (2, OUT_OF_STEP, [0]),
    "early_continue": (2, OUT_OF_STEP, [1]),
    "early_break": (2, OUT_OF_STEP, [1]),
    "early_exit": (2, MISSING, [1]),
    "conditional_expression": (2, OUT_OF_STEP, [0]),
    "short_circuit": (2, OUT_OF_STEP, [1]),
    "short_shard": (2, OUT_OF_STEP, [0, 1]),
    "while_on_data": (3, MISSING, [2]),
    "match_on_rank": (2, OUT_OF_STEP, [0]),
    "call_in_handler": (2, OUT_OF_STEP, [1]),
    "swallowed_error": (2, OUT_OF_STEP, [1]),
    "decorated": (2, OUT_OF_STEP, [0]),
    "alike_at_first": (2, OUT_OF_STEP, [0]),
    "arms_that_differ": (2, OUT_OF_STEP, [0]),
    "after_the_others_end": (2, MISSING, [0]),
    "across_groups": (2, MISSING, [0]),
    "stage_runs_alone": (2, UNMATCHED, [0]),
    "extra_send": (2, UNMATCHED, [0]),
    "skipped_send": (2, UNMATCHED, [1]),
}
SOUND_BRANCHES = {
    "root_and_others": (3, "collective.dtype-mismatch", [0]),
    "root_returns_early": (2, "collective.dtype-mismatch", [0, 1]),
    "two_tests_of_the_rank": (2, "collective.dtype-mismatch", [0, 1]),
    "dummy_for_an_empty_batch": (2, "collective.dtype-mismatch", [0, 1]),
    "sender_and_receiver": (2, "p2p.dtype-mismatch", [0, 1]),
}
CASES = SPLITS | SOUND_BRANCHES
FUNCTIONS = {
    node.name: range(node.lineno, node.end_lineno + 1)
    for node in ast.parse(SCRIPT.read_text()).body
    if isinstance(node, ast.FunctionDef)
}


@pytest.fixture(scope="module", params=[{}, {"NCCL_STAND_IN": "nccl"}], ids=["gloo", "stand-in"])
def job(request, tmp_path_factory):
    """Its script is gone by the time that any test looks."""
    folder = tmp_path_factory.mktemp("splits")
    script = Path(shutil.copy(SCRIPT, folder))
    command = at_once(script, {name: case[0] for name, case in CASES.items()})
    job = sanitize(command, folder, *UNTIL_ALL_STALL, env=request.param)
    script.unlink()
    return job


def led_from(name, findings):
    (finding,) = (f for f in findings if f["sites"] and f["sites"][0]["line"] in FUNCTIONS[name])
    return finding


@pytest.mark.parametrize("name", SPLITS)
def test_the_branch_leads(name, job):
    check_branch(job, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rank_only_if", "swallowed_error", "while_on_data", "extra_send"])
def test_the_branch_leads_on_a_gpu(name, tmp_path):
    command = at_once(SCRIPT, {name: SPLITS[name][0]})

    check_branch(sanitize(command, tmp_path, *GPU_LIMIT, env=ON_GPU), name)


def check_branch(job, name):
    finding = led_from(name, job.errors)

    assert (finding["cause"], finding["ranks"]) == SPLITS[name][1:], job.stderr
    assert finding["sites"][0]["line"] in marked_lines(SCRIPT, "branch")
    advice = " ".join([finding["summary"], *finding["fix"]])
    assert not [word for word in ("pad", "dtype", "Allocate") if word in advice]


@pytest.mark.parametrize("name", SOUND_BRANCHES)
def test_arms_that_are_meant_to_meet_keep_their_own_fault(name, job):
    finding = led_from(name, job.errors)

    assert (finding["cause"], finding["ranks"]) == SOUND_BRANCHES[name][1:], job.stderr
    assert finding["sites"][0]["line"] in marked_lines(SCRIPT, "call")


def test_the_step_is_named(job):
    finding = led_from("rank_only_if", job.errors)

    assert finding["summary"] == "only rank 0 calls evaluate(), which communicates, after step 3"
    assert (finding["step"], finding["certainty"]) == (3, "proven")


def test_diagnose_says_the_same_without_the_source(job):
    errors = [each for each in commsan.diagnose(job.out).findings if each.severity == "error"]
    later = msgspec.json.decode(msgspec.json.encode(errors))

    for name in SPLITS:
        now, then = led_from(name, later), led_from(name, job.errors)
        assert [now[key] for key in ("cause", "ranks", "summary", "sides", "fix")] == [
            then[key] for key in ("cause", "ranks", "summary", "sides", "fix")
        ]


def test_flight_recorder_dumps_give_the_branch_until_the_source_changes(tmp_path):
    script = Path(shutil.copy(SCRIPT, tmp_path))
    env = {"TORCH_FR_BUFFER_SIZE": "100"}
    execute(at_once(script, {"dumped": 2}), tmp_path / "dumps", env)

    root = commsan.diagnose(tmp_path / "dumps").root_cause
    assert (root.cause, root.ranks) == (OUT_OF_STEP, (0,))
    assert root.sites[0].code == "if rank == 0 and step == 2:  # branch"

    script.write_text(SCRIPT.read_text().replace("rank == 0 and step == 2", "step == 2"))
    root = commsan.diagnose(tmp_path / "dumps").root_cause
    assert root.cause == OUT_OF_STEP
    assert not any(side.path for side in root.sides)

    script.unlink()
    shutil.copy(SCRIPT, tmp_path / "dumps")
    assert commsan.diagnose(tmp_path / "dumps").root_cause.sites[0].code.endswith("# branch")
