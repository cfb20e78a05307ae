"""Holds a rank that has finished its steps, until the supervisor ends the job or lets it go on.

It waits as its next step begins, so that logging and checkpoints after the last one are covered.
"""

from __future__ import annotations

import time
import weakref
from typing import Any

import torch

from ..recorder.session import TRAINING, contained, session
from ..recorder.training import hooks
from ..recorder.training.patching import observe, when_imported
from ..recorder.training.steps import progress
from .channel import LIMIT_FILE
from .ending import flush_output, leave, spool
from .nccl import binding as nccl

_FIRST_POLL_S, _LONGEST_POLL_S = 0.01, 0.5
_MOST_STEPS_AHEAD = 1  # of a device that has not finished --steps

_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_awaited: list[str | None] = []  # the device's work up to --steps, once the host is past them


def install() -> None:
    hooks.before_step.append(_before_step)
    hooks.on_new_world.append(_awaited.clear)
    observe(torch.optim.Optimizer, "__init__", after=_after_optimizer_init)
    when_imported("deepspeed.runtime.engine", _patch_deepspeed)


@contained(TRAINING)
def _before_step(step: int) -> None:
    journal, (steps, _) = session.journal, _limits()
    if journal is None or not steps or step <= steps or _may_be_in_first_step():
        return
    if not _awaited:
        # Only what the rank has waited for counts, and not a receive posted for the next step.
        _awaited.append(nccl.record_event(nccl.current_stream()))
    flush_output()
    pause, told = _FIRST_POLL_S, ""
    try:
        while step > _limits()[1]:
            # Waiting for the device would turn its lag into a call that the job never made.
            if (hold := "done" if nccl.is_done(_awaited[0]) else "busy") != told:
                journal.event("held", device=(told := hold), after=step - 1)
            time.sleep(pause := min(2 * pause, _LONGEST_POLL_S))
    finally:
        journal.event("held", device=None, after=0)
    if step > steps + _MOST_STEPS_AHEAD:
        # A real host stops too, once its queue is full. Only then does the hang show as a wait.
        nccl.synchronize_event(_awaited[0])


def _limits() -> list[int]:
    try:
        return list(map(int, (spool() / LIMIT_FILE).read_bytes().split()))
    except FileNotFoundError:
        leave("its supervisor has gone")


def _may_be_in_first_step() -> bool:
    """How many optimizers make a step shows only once one of them has stepped again."""
    is_first = progress.done == 1 and progress.is_over
    return is_first and any(weakref.ref(each) not in progress.stepped for each in _optimizers)


@contained(TRAINING)
def _after_optimizer_init(result: None, optimizer: Any, *_: Any, **__: Any) -> None:
    _optimizers.add(optimizer)


@contained(TRAINING)
def _patch_deepspeed(module: Any) -> None:
    """It skips the optimizer after an overflow, which made-up gradients can give in every step."""
    observe(module.DeepSpeedEngine, "_take_model_step", after=_after_deepspeed_step)


@contained(TRAINING)
def _after_deepspeed_step(result: None, engine: Any, *_: Any, **__: Any) -> None:
    if progress.is_new_work and progress.backward_passes:
        for observers in (hooks.before_scaler_step, hooks.after_scaler_step):
            hooks.notify(observers, None, engine.basic_optimizer)
