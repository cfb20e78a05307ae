"""Refuses a script that --ranks has started many times, if it then starts ranks of its own.

A template sees most such scripts in time, and runs them once. It cannot see into a shell script,
nor foresee what a library will do.
"""

from __future__ import annotations

import os

import torch

from ..ending import end_with_gap
from .plan import LAUNCHED_VARIABLE
from .triggers import Triggers

_SPAWNS = dict.fromkeys(("torch.multiprocessing", "torch.multiprocessing.spawn"), "start_processes")


def install() -> None:
    Triggers(_SPAWNS, _before_spawn).turn(True)


def _before_spawn() -> None:
    is_one_of_many = LAUNCHED_VARIABLE in os.environ and "RANK" in os.environ
    if is_one_of_many and not torch.distributed.is_initialized():
        end_with_gap(
            "each rank of --ranks would spawn ranks of its own",
            "Give --gpus-per-node in place of --ranks.",
        )
