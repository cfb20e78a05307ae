"""Where the launch begins in a Python of the job: at its start, and once it has imported torch."""

from __future__ import annotations

import os
import sys

from .plan import LAUNCHED_VARIABLE, TEMPLATE_VARIABLE, Share


def at_start() -> None:
    if share := os.environ.pop(TEMPLATE_VARIABLE, ""):
        from . import template

        template.start(Share.decode(share))


def after_torch() -> None:
    """Call this after all else that wraps `init_process_group`."""
    from . import torchrun, trainers

    torchrun.install()
    trainers.install()
    if LAUNCHED_VARIABLE in os.environ:
        from . import spawning

        spawning.install()
    if template := sys.modules.get(f"{__package__}.template"):
        template.current.after_torch()
