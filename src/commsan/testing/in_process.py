"""Loads the job's side of commsan into a process that did not start with our sitecustomize."""

import os
import runpy
import sys
from typing import Any

from commsan.recorder.options import BOOT_FOLDER
from commsan.simulation import options as simulation


def simulate_gpus(gpus_per_node: int | None) -> None:
    """Let pytest's own process see GPUs, since tests count them before they start any rank."""
    os.environ[simulation.VARIABLE] = simulation.Options(gpus_per_node).encode()
    load = _boot()["_load"]
    load("simulation.startup").start()
    load("simulation.install").install_gpus()


def record_forked_child() -> None:
    boot = _boot()
    if "torch" not in sys.modules:
        boot["_wait_for_use"]()
        return
    boot["_start_recorder"]()
    if simulation.VARIABLE in os.environ:
        boot["_load"]("simulation.install").install()


def _boot() -> dict[str, Any]:
    return runpy.run_path(str(BOOT_FOLDER / "sitecustomize.py"))
