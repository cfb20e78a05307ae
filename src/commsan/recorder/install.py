"""Starts the recorder in a process that has imported torch."""

from __future__ import annotations

import sys

from .flight_recorder import release_of
from .options import Options

OLDEST_TORCH = (2, 7)


def install(options: Options) -> None:
    import torch

    if not torch.distributed.is_available() or hasattr(sys, "_commsan_recorder"):
        return
    sys._commsan_recorder = options  # type: ignore[attr-defined]
    from .session import mark_uncompiled, session

    session.options = options
    try:
        if release_of(torch.__version__) < OLDEST_TORCH:
            raise RuntimeError(f"torch {torch.__version__} is older than 2.7")
        from . import nccl_hook, upkeep, worlds
        from .async_ops import strict
        from .libraries import install as libraries
        from .torch_upkeep import TorchUpkeep

        sys._commsan_on_nccl = nccl_hook.on_nccl  # type: ignore[attr-defined]
        mark_uncompiled()
        upkeep.current = TorchUpkeep()
        worlds.install()
        libraries.install()
        if options.nccl_plugin:
            from .nccl.setup import follow_job

            follow_job(options.nccl_plugin)
        if options.strict:
            strict.install()
            follow_synchronising()
    except Exception:
        session.stop_recording()
    open_if_rank()


def follow_synchronising() -> None:
    """Tell `--strict` whenever the job has waited for its whole device."""
    import torch

    from .async_ops import strict
    from .training.patching import observe

    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        observe(torch._C, name, after=strict.after_synchronising)


def open_if_rank() -> None:
    """Start a ring if the variables make this process a rank, as they may only after a fork."""
    from .session import session

    try:
        if not session.broken:
            from . import identity, worlds

            if identity.claim_rank():
                worlds.open_early()
    except Exception:
        session.stop_recording()
