"""Starts each part that follows the training loop, once the job has made its first world."""

from __future__ import annotations

from . import gradient_paths, hooks, reshuffling, steps, unreduced


def install() -> None:
    hooks.install()
    steps.install()
    gradient_paths.install()
    reshuffling.install()
    unreduced.install()
