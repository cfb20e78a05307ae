"""The pytest plugin, on tests whose ranks use real NCCL."""

import os
import re
import sys

import pytest
from jobs import NCCL_ON_LOOPBACK, SUPPORT, execute

pytestmark = pytest.mark.gpu

TEST = """\
import subprocess
from jobs import NCCL_PROGRAMS, torchrun

def test_it():
    subprocess.run(torchrun(2, NCCL_PROGRAMS, {name!r}), check=True)
"""


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("trains", set()),
        ("buffer_written", {"async.buffer-modified"}),
        ("both_receive", {"deadlock.cycle"}),
    ],
)
def test_a_test_fails_only_if_its_ranks_are_at_fault(name, causes, tmp_path):
    (tmp_path / "test_it.py").write_text(TEST.format(name=name))
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    env = NCCL_ON_LOOPBACK | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": path}
    command = [sys.executable, "-m", "pytest", "-p", "commsan.pytest_plugin", "--commsan"]
    session = execute(command, tmp_path, env, timeout=80)  # less than NCCL's timeout

    assert set(re.findall(r"^error\[(.*?)\]", session.stdout, re.M)) == causes, session.stdout
    assert session.status == bool(causes)
    assert "checked the ranks of 1 test" in session.stdout
