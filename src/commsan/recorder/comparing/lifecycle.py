"""Starts the comparisons, and writes their last events."""

from __future__ import annotations

import sys
from typing import Any

from ..session import COMPARING, contained, session
from ..training import hooks
from ..training.patching import observe, when_imported
from . import batches, events, weights


@contained(COMPARING)
def install() -> None:
    if not session.options.check_training:
        return
    hooks.on_new_world.append(_on_new_world)
    weights.install()
    batches.install()
    when_imported("megatron.core.distributed.distributed_data_parallel", _patch_megatron)
    when_imported("deepspeed.runtime.engine", _patch_deepspeed)


@contained(COMPARING)
def _on_new_world() -> None:
    if session.journal:
        session.journal.set_sticky("check_training", "check_training")


@contained(COMPARING)
def _patch_megatron(module: Any) -> None:
    wrapper = getattr(module, "DistributedDataParallel", None)
    observe(wrapper, "forward", batches.before_megatron_forward)
    # Its pipelines call autograd's engine directly, so this is where a backward pass shows.
    observe(wrapper, "finish_grad_sync", weights.before_megatron_reduction, batches.commit)


@contained(COMPARING)
def _patch_deepspeed(module: Any) -> None:
    engine = getattr(module, "DeepSpeedEngine", None)
    observe(engine, "forward", batches.before_deepspeed_forward)
    observe(engine, "_take_model_step", weights.before_deepspeed_step)


@contained(COMPARING)
def flush(final: bool) -> None:
    if not session.options.check_training:
        return
    if not final:
        events.queue.write_ready()
        return
    # After a failure, the ranks have stopped at different points, and the device may be unusable.
    if sys.exc_info()[1] is None and getattr(sys, "last_value", None) is None:
        weights.check_at_end()
    events.queue.drain()
