"""The stacks part inside the framework, and the job's own `if` is further in."""

from pathlib import Path

import pytest
from jobs import framework_python, marked_lines, only_error, sanitize, torchrun

pytestmark = pytest.mark.frameworks

SCRIPT = Path(__file__).parent / "jobs" / "hf_eval_rank0.py"


def test_evaluation_on_the_main_process_leads_with_its_if(tmp_path):
    job = sanitize(torchrun(2, SCRIPT, python=framework_python("trainers")), tmp_path)

    root = only_error(job, "collective.op-mismatch", [0])
    first = root["sites"][0]
    assert (first["file"], {first["line"]}, root["step"]) == (str(SCRIPT), marked_lines(SCRIPT), 5)
    assert root["fix"][0].startswith("Call trainer.evaluate() on every rank")
