"""Imports in a template what each of its ranks would otherwise import for itself."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import abc
from collections.abc import Callable
from importlib.util import find_spec

from ...knowledge.variables import known_variables
from ...recorder.session import contained
from . import script
from .script import Import

MANY_RANKS = 8  # of one template; from here on an import that proves needless costs little
_CROWDED_RANKS = 32  # from here on, a few megabytes in each rank matter
# An optimizer's first use imports the first, and a model or its first step the others.
_LAZY_PARTS = (
    *("torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp"),
    "torch.profiler._cupti_monitor",
)
_WIDTH, _WARM_UP_STEPS = 512, 8
_NEEDS_LAZY_PARTS = r"optim|compile|DistributedDataParallel|fsdp|Trainer"


def preload(ranks: int, imports: list[Import], has_forked: Callable[[], bool]) -> None:
    """An import may itself have to fork, and the ranks then go on without the rest."""
    torch_spec = getattr(sys.modules.get("torch"), "__spec__", None)
    if ranks < 2 or getattr(torch_spec, "_initializing", False):
        return
    wanted = list(imports)
    if ranks >= MANY_RANKS or ("torch" in sys.modules and script.mentions(_NEEDS_LAZY_PARTS)):
        wanted += [Import(0, name) for name in _LAZY_PARTS]
    is_past_own = False  # a module of the job's may prepare for the imports that follow it
    for line, module, names in wanted:
        if has_forked():
            return
        if not _is_installed(module):
            is_past_own = is_past_own or module not in sys.modules
        elif not is_past_own or not line or module.partition(".")[0] == "torch":
            with contextlib.suppress(Exception):  # the job's own import will raise it again
                __import__(module, fromlist=names)
    if ranks >= _CROWDED_RANKS and hasattr(sys, "_commsan_recorder") and not has_forked():
        _prepare_first_world()


@contained(None)
def _prepare_first_world() -> None:
    """Do once what would make each rank copy megabytes as it joins a group and wraps its model."""
    from ...recorder import worlds
    from ...recorder.native import loading

    worlds.intercept()
    loading.on_new_world()
    with contextlib.suppress(Exception):
        sys.modules["torch._dynamo.trace_rules"].clear_lru_cache()  # DDP's constructor would
    with contextlib.suppress(Exception):
        _warm_up()
    gc.collect()  # or its optimizer would be frozen, and count as one of the job's


def _warm_up() -> None:
    """Python writes to code as it first runs it, and torch and we fill caches. A backward pass is
    left out, as autograd may refuse to work in a fork after one."""
    import torch
    from torch import nn

    known_variables()
    for kind in (abc.Mapping, abc.Sequence, abc.Iterable):
        isinstance(torch.empty(0), kind)  # the first check of a type visits every subclass
    with torch.random.fork_rng(), torch.device("cpu"):
        layers = nn.Embedding(8, _WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.LayerNorm(_WIDTH)
        model, labels = nn.Sequential(*layers), torch.zeros(_WIDTH, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(_WARM_UP_STEPS):
        nn.functional.cross_entropy(model(labels), labels)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()


def _is_installed(module: str) -> bool:
    try:
        spec = find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return False
    origin = spec.origin if spec else None
    return origin in ("built-in", "frozen") or (origin is not None and not script.is_jobs(origin))
