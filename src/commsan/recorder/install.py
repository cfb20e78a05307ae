"""Starts the recorder in a process that has imported torch."""

from __future__ import annotations

import os
import sys

from .flight_recorder import release_of
from .options import Options

OLDEST_TORCH = (2, 7)
_CLAIM = "COMMSAN_CLAIMED_RANK"


def install(options: Options) -> None:
    import torch

    if not torch.distributed.is_available() or hasattr(sys, "_commsan_recorder"):
        return
    sys._commsan_recorder = options  # type: ignore[attr-defined]
    from .session import session

    session.options = options
    try:
        if release_of(torch.__version__) < OLDEST_TORCH:
            raise RuntimeError(f"torch {torch.__version__} is older than 2.7")
        from . import worlds
        from .async_ops import strict

        worlds.install()
        if options.strict:
            strict.install()
        # A rank's children inherit its variables, and must not be mistaken for that rank.
        claim = f"{os.environ.get('MASTER_PORT')}/{os.environ.get('RANK')}"
        if "LOCAL_RANK" in os.environ and os.environ.get(_CLAIM) != claim:
            os.environ[_CLAIM] = claim
            worlds.open_early()
    except Exception:
        session.stop_recording()
