"""Each kind of slowness in torchtitan. benchmarks/slow.py measures the gains."""

import pytest
from jobs import marked_lines
from slow_titan import CASES, SCRIPT, Case, run_case

pytestmark = pytest.mark.frameworks


def warnings_of(outcome):
    return [each for each in outcome.report["findings"] if each["severity"] != "note"]


@pytest.mark.parametrize("name", CASES)
def test_names_the_kind_the_ranks_and_the_line(name, tmp_path):
    case = CASES[name]
    outcome, _ = run_case(case, case.slow, tmp_path)
    first, *_ = warnings_of(outcome)
    assert (first["slowness"]["kind"], first["ranks"]) == (case.kind, case.ranks), outcome.stderr
    if case.mark:
        assert first["sites"][0]["line"] in marked_lines(SCRIPT, case.mark), outcome.stderr


@pytest.mark.parametrize(("layout", "size"), [("fsdp", 2), ("pipeline", 2), ("pipeline", 4)])
def test_a_healthy_job_stays_quiet(layout, size, tmp_path):
    outcome, _ = run_case(Case(layout, size, "", "", []), "", tmp_path, {"LAYER_S": "0"})
    assert warnings_of(outcome) == [], outcome.stderr
    assert outcome.report["timing"]["step"] == 30
