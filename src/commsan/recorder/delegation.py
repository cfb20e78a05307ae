"""Leaves a supervisor's work to a child, for a process that must not import our dependencies."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from .native.target import Unavailable
from .nccl import setup

_MAIN = (
    "import sys; sys.path[:1] = []; import json; sys.path += json.loads(sys.argv[1]); "
    "from commsan.supervisor.{} import main; main(sys.argv[2])"
)


def supervisor_command(module: str, argument: object) -> list[str]:
    """Return a command that gives `argument`, as JSON, to the `main` of a supervisor's module."""
    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # The job's own folder stays off the path, as its files may be named like our dependencies.
    path = [*(entry for entry in sys.path[1:] if entry not in ("", os.getcwd())), package]
    arguments = json.dumps(path, default=str), json.dumps(argument)
    return [sys.executable, "-c", _MAIN.format(module), *arguments]


def prepare_plugin(mode: setup.Mode) -> setup.PluginSetup:
    return setup.prepare(mode, _build_plugin)


def _build_plugin() -> str:
    done = subprocess.run(
        supervisor_command("native.nccl_plugin", "calls"),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise Unavailable(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
    built = setup.PluginSetup(*json.loads(done.stdout.splitlines()[-1]))
    if not built.path:
        raise Unavailable(built.build_problem)
    return built.path
