"""A library that bypasses torch.distributed is a gap once it is used.

These need a GPU, so small packages with the same entry points stand in for them.
"""

import sys
from pathlib import Path

import pytest
from jobs import SUPPORT
from supervised import PROGRAM, errors_of, python, verdict

JOB = Path(__file__).with_name("unseen_libraries.py")
LIMIT = ("--stall-after", "1", "--stall-limit", "6")
PACKAGES = {
    "deep_ep/__init__.py": """
import torch
class Buffer:
    def __init__(self, group):
        if group is None:
            raise ValueError
        self.group = group
""",
    "nixl/_api.py": "class nixl_agent:\n    def __init__(self): pass",
    "horovod/torch/mpi_ops.py": "calls = []\ninit = lambda: calls.append(1)\n"
    "is_initialized = lambda: bool(calls)",
    "nvshmem/core/_internal_tracking.py": "_is_initialized = {'status': 0}",
    "nvshmem/core/__init__.py": "from ._internal_tracking import _is_initialized\n"
    "init = lambda: _is_initialized.update(status=1)",
}


def run_beside(stage, packages, command, *flags):
    for name, text in packages.items():
        path = stage.folder / "site" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    paths = [stage.folder / "site", SUPPORT, *filter(None, sys.path)]
    return stage.run(command, *flags, env={"PYTHONPATH": ":".join(map(str, paths))})


def gaps(job):
    return {gap["summary"]: gap["ranks"] for gap in job.report["gaps"]}


def test_an_import_leaves_no_gap_and_blocks_no_proof(stage):
    job = run_beside(stage, PACKAGES, [sys.executable, JOB, "only_imports"])

    assert verdict(job.report) == [("deadlock.cycle", "error", "proven", (0, 1))], job.stderr
    assert gaps(job) == {}


def test_use_is_a_gap_on_the_ranks_that_used_it_and_blocks_the_proof(stage):
    job = run_beside(stage, PACKAGES, [sys.executable, JOB, "uses"], *LIMIT)

    assert errors_of(job.report) == [("deadlock.cycle", "error", "likely", (0, 1))], job.stderr
    assert gaps(job) == {
        f"may also communicate through {name}, which is not checked": [1]
        for name in ("DeepEP", "NIXL", "Horovod", "NVSHMEM", "torch's symmetric memory")
    }


@pytest.mark.parametrize(("scenario", "is_shown"), [("healthy", False), ("cycle", True)])
def test_a_library_whose_use_cannot_be_told_is_a_gap_only_beside_a_wait(stage, scenario, is_shown):
    packages = {"deep_ep.py": "Buffer = dict", "nvshmem/bindings.py": "", "mpi4py/MPI.py": ""}
    code = "import runpy, deep_ep, nvshmem.bindings, mpi4py.MPI\n"
    code += f"runpy.run_path({str(PROGRAM)!r}, run_name='__main__')"
    command = [*python(code), scenario, "2", "0", "1"]
    job = run_beside(stage, packages, command, *(LIMIT if is_shown else ()))

    assert [finding["certainty"] for finding in job.errors] == ["likely"] * is_shown, job.stderr
    assert gaps(job) == {
        f"loaded {name}, whose calls cannot be seen, so no hang is proven": [0, 1]
        for name in ("DeepEP", "NVSHMEM", "mpi4py")
        if is_shown
    }
