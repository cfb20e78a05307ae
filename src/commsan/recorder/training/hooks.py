"""The moments of a training loop. A check adds a `contained` function to the list it needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..session import TRAINING, contained, session, uncompiled
from ..writer.stacks import Stack
from .patching import Observer, observe, when_imported

# Each comment gives the arguments that the list's functions are called with.
on_new_world: list[Observer] = []  # (): forget all that is known of the last one
on_ddp_created: list[Observer] = []  # (ddp)
# (model, args, kwargs), for DDP and for the outermost FSDP unit; not for recomputation in backward.
before_forward: list[Observer] = []
after_buffers_synced: list[Observer] = []  # (), once DDP has broadcast them
before_backward: list[Observer] = []  # (roots); not for a backward inside another
after_backward: list[Observer] = []  # ()
after_grad: list[Observer] = []  # (inputs), for torch.autograd.grad
before_step: list[Observer] = []  # (number), as the first sign of a new step shows
before_optimizer_step: list[Observer] = []  # (optimizer)
after_optimizer_step: list[Observer] = []  # (optimizer)
# (scaler, optimizer), around GradScaler.step, which skips the optimizer's step on an overflow.
before_scaler_step: list[Observer] = []
after_scaler_step: list[Observer] = []
on_batch: list[Observer] = []  # (iterator, batch), from a DataLoader
on_loader_end: list[Observer] = []  # (iterator)
on_out_of_memory: list[Observer] = []  # (), as the exception is made

_graph_task_id: Callable[[], int] = torch._C._current_graph_task_id


@contained(TRAINING)
def install() -> None:
    register_optimizer_step_pre_hook(_before_optimizer_step)
    register_optimizer_step_post_hook(_after_optimizer_step)
    observe(torch.amp.GradScaler, "step", _before_scaler_step, _after_scaler_step)
    observe(DistributedDataParallel, "__init__", after=_after_ddp_init)
    observe(DistributedDataParallel, "_pre_forward", _before_ddp_forward)
    observe(DistributedDataParallel, "_sync_module_buffers", after=_after_buffers_synced)
    for module in (torch.autograd, torch.autograd.graph):  # the job may have replaced either
        observe(module, "_engine_run_backward", _before_engine, _after_engine)
    observe(_BaseDataLoaderIter, "__next__", after=_after_next, on_error=_on_next_error)
    observe(torch.OutOfMemoryError, "__init__", _on_out_of_memory)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", _patch_fsdp1)
    when_imported("torch.distributed.fsdp._fully_shard._fsdp_state", _patch_fsdp2)


def notify(observers: list[Observer], *args: Any) -> None:
    for observer in observers:
        observer(*args)


def is_in_backward() -> bool:
    return _graph_task_id() != -1


def is_from_engine(stack: Stack) -> bool:
    """Tell whether C++ made a call in a backward pass with no Python frame between, as DDP does."""
    return bool(stack.lines) and stack.lines[0].function == "_engine_run_backward"


@uncompiled
def _before_optimizer_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_compiling() and session.journal is not None:
        notify(before_optimizer_step, optimizer)


@uncompiled
def _after_optimizer_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_compiling() and session.journal is not None:
        notify(after_optimizer_step, optimizer)


@contained(TRAINING)
def _before_scaler_step(scaler: Any, optimizer: Any, *_: Any, **__: Any) -> None:
    notify(before_scaler_step, scaler, optimizer)


@contained(TRAINING)
def _after_scaler_step(result: Any, scaler: Any, optimizer: Any, *_: Any, **__: Any) -> None:
    notify(after_scaler_step, scaler, optimizer)


@contained(TRAINING)
def _after_ddp_init(result: None, ddp: Any, /, *_: Any, **__: Any) -> None:
    notify(on_ddp_created, ddp)


@contained(TRAINING)
def _before_ddp_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    _before_forward(ddp, args, kwargs)


@contained(TRAINING)
def _after_buffers_synced(*_: Any, **__: Any) -> None:
    notify(after_buffers_synced)


@contained(TRAINING)
def _patch_fsdp1(module: Any) -> None:
    observe(module, "_root_pre_forward", _before_fsdp1_forward)


@contained(TRAINING)
def _before_fsdp1_forward(state: Any, module: Any, args: Any, kwargs: Any) -> None:
    if state._is_root is not False:  # None until the root's first pass
        _before_forward(module, args, kwargs)


@contained(TRAINING)
def _patch_fsdp2(module: Any) -> None:
    observe(module.FSDPState, "_root_pre_forward", _before_fsdp2_forward)


@contained(TRAINING)
def _before_fsdp2_forward(state: Any, module: Any, args: Any, kwargs: Any) -> None:
    if state._state_ctx.iter_forward_root is None:
        _before_forward(module, args, kwargs)


def _before_forward(model: Any, args: Any, kwargs: Any) -> None:
    if not is_in_backward():
        notify(before_forward, model, args, kwargs)


@contained(TRAINING)
def _before_engine(roots: Any, *_: Any, **options: Any) -> None:
    if options.get("accumulate_grad") and not is_in_backward():
        notify(before_backward, roots)


@contained(TRAINING)
def _after_engine(result: Any, roots: Any, *args: Any, **options: Any) -> None:
    if is_in_backward():
        return
    if options.get("accumulate_grad"):
        notify(after_backward)
    elif len(args) > 3:
        notify(after_grad, args[3])


@contained(TRAINING)
def _after_next(batch: Any, iterator: Any) -> None:
    notify(on_batch, iterator, batch)


@contained(TRAINING)
def _on_next_error(error: BaseException, iterator: Any) -> None:
    if isinstance(error, StopIteration):
        notify(on_loader_end, iterator)


@contained(TRAINING)
def _on_out_of_memory(*_: Any, **__: Any) -> None:
    notify(on_out_of_memory)
