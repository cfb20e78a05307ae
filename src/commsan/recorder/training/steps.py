"""Numbers the training steps, and records the batches and passes that each is made of.

A step ends when the optimizers have stepped, and the next begins with a training loader's batch, a
forward pass that records gradients, or a backward pass. Evaluation and checkpoints lie between.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .. import format
from ..session import TRAINING, contained, session
from ..writer import stacks
from . import hooks


class Progress:
    """How far this rank has trained in its present world."""

    def __init__(self) -> None:
        self.done = 0  # how many steps have reached an optimizer
        self.step = 0  # the one that is running or has just ended; 0 where that is not known
        self.is_over = False
        self.backward_passes = 0
        self.is_new_work = True  # there has been a pass since an optimizer last stepped
        # The optimizers of step `done`. A WeakSet's methods, being Python, cost far more.
        self.stepped: set[weakref.ref[Any]] = set()
        self.optimizers = 1  # how many of them the step before had
        # A loader is for training once a backward pass has followed one of its batches.
        self.training_datasets: set[int] = set()
        self.last_batch: tuple[int, stacks.Stack] | None = None


progress = Progress()


def install() -> None:
    hooks.on_new_world.append(progress.__init__)  # type: ignore[misc]
    hooks.on_batch.append(_on_batch)
    hooks.on_loader_end.append(_on_loader_end)
    hooks.before_forward.append(_before_forward)
    hooks.before_backward.append(_before_backward)
    hooks.after_backward.append(lambda: _note_time(format.BACKWARD_ENDED))
    hooks.after_buffers_synced.append(lambda: _note_time(format.BUFFERS_SYNCED))
    hooks.before_optimizer_step.append(_before_optimizer_step)
    hooks.after_optimizer_step.append(_after_optimizer_step)
    hooks.before_scaler_step.append(lambda scaler, optimizer: _before_optimizer_step(optimizer))
    hooks.after_scaler_step.append(lambda scaler, optimizer: _after_optimizer_step(optimizer))
    hooks.on_out_of_memory.append(_on_out_of_memory)


@contained(TRAINING)
def _on_batch(iterator: Any, batch: Any) -> None:
    dataset = id(iterator._dataset)
    if dataset in progress.training_datasets:
        progress.last_batch = None
        if torch.is_grad_enabled():
            _begin_step()
            _mark("batch", stacks.here(), batches=iterator._num_yielded)
    else:
        progress.last_batch = dataset, stacks.here()


@contained(TRAINING)
def _on_loader_end(iterator: Any) -> None:
    progress.last_batch = None
    if id(iterator._dataset) in progress.training_datasets and torch.is_grad_enabled():
        _mark("epoch", stacks.here(), batches=iterator._num_yielded)


@contained(TRAINING)
def _before_forward(model: Any, args: Any, kwargs: Any) -> None:
    if torch.is_grad_enabled() and model.training:
        progress.is_new_work = True
        _begin_step()
        _mark("forward", stacks.here())


@contained(TRAINING)
def _before_backward(roots: Any) -> None:
    progress.is_new_work = True
    progress.backward_passes += 1
    _begin_step()
    if progress.last_batch:
        dataset, stack = progress.last_batch
        progress.last_batch = None
        if len(progress.training_datasets) >= 64:  # a job may make a dataset for each epoch
            progress.training_datasets.clear()
        progress.training_datasets.add(dataset)
        _mark("batch", stack)
    _mark("backward", stacks.here())


@contained(TRAINING)
def _on_out_of_memory() -> None:
    _mark("out_of_memory", stacks.here())


def _begin_step() -> None:
    if not progress.done:
        # Until an optimizer is seen, a second pass may as well belong to a second step.
        _set_step(1 if progress.backward_passes <= 1 else 0, is_over=False)
    elif progress.is_over:
        _set_step(progress.done + 1, is_over=False)


@contained(TRAINING)
def _before_optimizer_step(optimizer: Any) -> None:
    """A new step shows as an optimizer that steps again, but ZeRO steps one for each partition."""
    reference = weakref.ref(optimizer, progress.stepped.discard)
    is_repeat = reference in progress.stepped or not progress.stepped
    if is_repeat and progress.is_new_work:
        progress.done += 1
        progress.optimizers = len(progress.stepped)
        progress.stepped.clear()
    progress.stepped.add(reference)
    progress.is_new_work = not progress.backward_passes  # Megatron may call the engine directly
    _set_step(progress.done, is_over=False)


@contained(TRAINING)
def _after_optimizer_step(optimizer: Any) -> None:
    if len(progress.stepped) >= progress.optimizers:
        _set_step(progress.done, is_over=True)


def _set_step(step: int, is_over: bool) -> None:
    if session.journal and (step, is_over) != (progress.step, progress.is_over):
        if step > progress.step:
            hooks.notify(hooks.before_step, step)
        progress.step, progress.is_over = step, is_over
        session.journal.set_step(step, is_over)


def _note_time(kind: int) -> None:
    """DDP waits for its calls in C++, where no wait is seen."""
    if session.journal:
        session.journal.ring.put(kind)


def _mark(kind: str, stack: stacks.Stack, batches: int = 0) -> None:
    """`batches` is how many its loader has given in this epoch."""
    if session.journal:
        session.journal.mark(kind, stack, batches)
