"""Stands in for the GPUs in a process that has just imported torch and started the recorder."""

from __future__ import annotations

import functools
import sys

from . import options
from .ending import end_with_gap

_REPORT_IT = "Please report this as a bug in commsan, with the release of torch."


def install() -> None:
    if hasattr(sys, "_commsan_simulation"):
        return
    sys._commsan_simulation = True  # type: ignore[attr-defined]
    try:
        _install()
    except Exception as error:  # a job that caught this would go on with half of it
        end_with_gap(f"the simulation could not start: {error!r}", _REPORT_IT, error)


@functools.cache
def install_gpus() -> None:
    """This part needs no recorder, and so also serves pytest's own process."""
    from .nccl import binding as nccl
    from .redirects import install as redirects
    from .tensors import kernels

    kernels.install()
    redirects.install()
    nccl.install_for_dry_run()


def _install() -> None:
    from . import step_limit
    from .launch import hooks as launch
    from .witness import install as witness

    witness.install()
    install_gpus()
    if not options.Options.read().test:
        step_limit.install()
    launch.after_torch()
