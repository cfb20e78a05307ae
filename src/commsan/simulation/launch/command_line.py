"""Turns the user's command into the one that a dry run starts. It runs outside the job."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ...model.errors import InputError
from ...model.torchrun import parse_torchrun
from . import clusters
from .capacity import allow_more_files
from .launcher import python_of
from .plan import RANKS_VARIABLE, SPARE_VARIABLE

# By program: the module that stands in for it.
_PROGRAMS = {**dict.fromkeys(clusters.NAMES, "clusters"), "nvidia-smi": "nvidia_smi"}


def launching(
    words: Sequence[str], ranks: int | None, spare_bytes: int, environ: dict[str, str], spool: Path
) -> list[str]:
    """Return the command that starts `ranks` ranks, or those of the command's own launcher."""
    command = clusters.without_starter(list(words), ranks is not None)
    _hide_cluster(environ, spool / "bin")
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
        raise InputError(f"cannot run {command[0]}: no such program")
    return [*_calling("ranks", "main", python_of(command) or sys.executable), *command]


def _calling(module: str, function: str, python: str) -> list[str]:
    """`_commsan` is there from the start. The current folder leaves the path, as it may hide a
    module of Python's."""
    program = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"from _commsan.simulation.launch.{module} import {function}; sys.exit({function}())"
    )
    return [python, "-c", program]


def _hide_cluster(environ: dict[str, str], folder: Path) -> None:
    """Put programs of ours first on the path, for the job's shell scripts to find."""
    folder.mkdir()
    for name, module in _PROGRAMS.items():
        call = shlex.join(_calling(module, "stand_in", sys.executable))
        (folder / name).write_text(f'#!/bin/sh\nexec {call} {name} "$@"\n')
        (folder / name).chmod(0o755)
        if module == "clusters" and not os.access(folder / name, os.X_OK) and shutil.which(name):
            raise InputError(
                f"cannot keep the job from starting {name}, as no program can run from "
                f"{folder.parent.parent}: set TMPDIR to another folder"
            )
    environ["PATH"] = f"{folder}{os.pathsep}{environ.get('PATH', os.defpath)}"
