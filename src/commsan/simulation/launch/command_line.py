"""Turns the user's command into the one that a dry run starts. It runs outside the job."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence

from ...model.errors import InputError
from ...model.torchrun import parse_torchrun
from .capacity import allow_more_files
from .launcher import python_of
from .plan import RANKS_VARIABLE, SPARE_VARIABLE

# `_commsan` is there from the start. The current folder leaves the path, as it may hide modules.
_RANKS_PROGRAM = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from _commsan.simulation.launch.ranks import main; sys.exit(main())"
)


def launching(
    words: Sequence[str], ranks: int | None, spare_bytes: int, environ: dict[str, str]
) -> list[str]:
    """Return the command that starts `ranks` ranks, or those of the command's own launcher."""
    command = list(words)
    environ[SPARE_VARIABLE] = str(spare_bytes)
    allow_more_files()
    if ranks is None:
        return command
    if ranks < 1:
        raise InputError(f"ranks is {ranks}; it must be at least 1")
    environ[RANKS_VARIABLE] = str(ranks)
    if parse_torchrun(command) or os.path.basename(command[0]) == "accelerate":
        return command
    if not shutil.which(command[0]):
        raise InputError(f"cannot run {command[0]}: it is no program that can be found")
    return [python_of(command) or sys.executable, "-c", _RANKS_PROGRAM, *command]
