"""Exceptions keep their own headline and place in the ranking, and get a fix of their own."""

from pathlib import Path

import pytest
from logged import LOST, STEPS, prefixed, read, report, timeout, traceback

from commsan.analysis.exception_fixes import Spread, exception_fixes
from commsan.analysis.logs.wording import describe
from commsan.analysis.verdict.action import with_action
from commsan.knowledge.exceptions import remedies
from commsan.knowledge.exceptions.remedies import SUBJECTS, all_remedies, remedy_for

MISSING = "FileNotFoundError: [Errno 2] No such file or directory: '/tmp/tokens.bin'"
TRACKER = "wandb.errors.errors.CommError: Run initialization has timed out after 90.0 sec."
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"

each_remedy = pytest.mark.parametrize("remedy", all_remedies(), ids=lambda r: r.example[:60])


def raised(remedy):
    file, _, function = (remedy.example_frame or "urllib3/pool.py send").partition(" ")
    return traceback(f'  File "{file}", line 7, in {function}\n{remedy.example}', rank=1)


@each_remedy
def test_example_keeps_its_headline_and_gets_the_fix_and_the_action(remedy):
    found = with_action(report(raised(remedy)))
    root = found.root_cause
    assert (root.cause, root.ranks) == ("process.exception", (1,))
    assert root.summary.startswith(f"rank 1 raised {remedy.example[:100]}")
    assert root.fix[: len(remedy.fix)] == remedy.fix
    assert found.action == remedy.action


@each_remedy
def test_action_agrees_with_the_fix(remedy):
    assert remedy.fix[0].startswith("Resubmit") == (remedy.action == "retry")
    assert remedy.action != "fix" or "resubmit" not in " ".join(remedy.fix).lower()


def test_no_action_depends_on_a_traceback():
    entries = all_remedies()
    first = next(index for index, remedy in enumerate(entries) if remedy.within)
    assert {remedy.action for remedy in entries[first:]} == {"fix"}


def test_every_file_is_loaded():
    assert {path.stem for path in Path(remedies.__file__).parent.glob("*.toml")} == {*SUBJECTS}


def test_a_recording_has_the_type_without_its_module():
    assert remedy_for([TRACKER.rpartition("errors.")[2]]).action == "retry"


def test_a_remedy_does_not_lift_an_exception_over_an_earlier_unknown_one():
    log = traceback("KeyError: 'label'", 2) + traceback("OSError: [Errno 116] Stale file handle", 0)
    found = with_action(report(log))
    assert (found.root_cause.ranks, found.action) == ((2,), "fix")


def test_an_exception_that_the_job_survived_stays_quiet():
    assert report(f"WARNING retrying after {TRACKER}\n{STEPS}").findings == ()


def test_a_wrapper_gives_the_fix_and_a_failed_clean_up_does_not():
    def outcome(first, second):
        found = with_action(report(traceback(first) + HANDLING + traceback(second)))
        return found.action, found.root_cause.fix[0].split(":")[0][:17]

    assert outcome("TimeoutError: no answer", TRACKER) == ("retry", "Resubmit")
    assert outcome("KeyError: 'x'", "OSError: [Errno 5] Input/output error") == (
        "fix",
        "Start at train.py",
    )


def test_only_ranks_that_waited_show_that_a_file_is_missing_on_some():
    alone = traceback(MISSING, rank=2)
    assert report(alone).root_cause.fix[0].startswith("Check that path")
    for others in (timeout(0) + timeout(1), traceback(LOST, rank=0)):
        assert report(alone + others).root_cause.fix[0].startswith("Only rank 2 missed the file")


def test_hosts_are_named_only_where_they_part_the_ranks():
    hosts = {0: "a", 1: "a", 2: "b", 3: "b"}
    assert Spread({2, 3}, {0, 1}, 4, hosts).who() == "ranks 2-3 on b"
    assert Spread({3}, {0, 1, 2}, 4, hosts).who() == "rank 3"
    assert Spread({3}, {0}, 4, {3: "b"}).who() == "rank 3"


def test_an_unknown_exception_gets_its_line_and_its_reach():
    log = traceback("KeyError: 'label'", 0) + traceback("KeyError: 'label'", 1)
    attempt = read({"job.log": log}).attempts[-1]
    start, reach = describe(attempt.events, (), {}).fix
    assert start.startswith("Start at train.py:26") and "one process" in reach
    assert "Every rank" in exception_fixes(["KeyError: 1"], (), Spread({0, 1}, (), 2), "")[1]


def test_advice_that_the_headline_cuts_off_is_kept_whole():
    advice = "Please call wait() first, e.g. Work.wait(), or set sync=True."
    error = f"RuntimeError: The buffer is busy. {'It is held by a call. ' * 8}{advice} You can cut"
    assert report(traceback(error)).root_cause.fix[0] == f"The message goes on: {advice}"
    short = report(traceback(f"RuntimeError: The buffer is busy. {advice}")).root_cause
    assert advice in short.summary and advice not in " ".join(short.fix)


def test_the_parameters_that_ddp_lists_are_quoted():
    error = "RuntimeError: Expected to have finished reduction in the prior iteration"
    listing = "Parameters which did not receive grad for rank 1: head.bias\n"
    root = report(traceback(error, 1) + prefixed("[rank1]: ", listing)).root_cause
    assert root.evidence[1].text.endswith("head.bias")
    assert root.fallout == ()
