import os
import sys
from importlib.util import find_spec

import pytest
from jobs import torchrun


@pytest.fixture
def launch(monkeypatch):
    """Return the maker of a job's command, for an interpreter that has TorchComms, or skip."""
    python = os.environ.get("TORCHCOMMS_PYTHON") or (find_spec("torchcomms") and sys.executable)
    if not python:
        pytest.skip("install torchcomms, or set TORCHCOMMS_PYTHON to an interpreter that has it")
    monkeypatch.setenv("TORCHCOMM_GLOO_INTERFACE", "lo")
    return lambda ranks, script, *arguments: torchrun(ranks, script, *arguments, python=python)
