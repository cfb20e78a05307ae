"""Keeps a dry run off the cluster: `srun` and its like are left out of a command, or refused."""

from __future__ import annotations

import os
import re
import shlex
import sys

from ...model.errors import InputError
from ..ending import end_with_gap
from .plan import LAUNCHED_VARIABLE

_STARTERS = ("srun", "mpirun", "mpiexec")
NAMES = (*_STARTERS, "sbatch", "salloc")
_OWN_LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate launch)\b")
# Every other option takes a value.
_SWITCH = re.compile(
    r"-[lOQuvXKq]+|--?(label|unbuffered|overlap|overcommit|exclusive|exact|pty|quiet|verbose|"
    r"kill-on-bad-exit|preserve-env|oversubscribe|allow-run-as-root|tag-output|report-bindings|"
    r"(no-)?container-(mount-home|remap-root|writable)|)"
)
_TWO_VALUES = re.compile(r"--?g?mca|-g?env")


def without_starter(words: list[str], has_ranks: bool) -> list[str]:
    """Return the part of a command that can run here. `has_ranks`: --ranks gives the size."""
    name = os.path.basename(words[0])
    if name == "deepspeed":
        _check_deepspeed(words, has_ranks)
    if name not in NAMES:
        return words
    if name not in _STARTERS:
        raise InputError(
            f"a dry run does not start {name}. Give it the command that the job's script runs, "
            "such as: commsan dry-run -- torchrun --nnodes 2 --nproc-per-node 8 train.py"
        )
    command = _program_in(words)
    if command and (has_ranks or _OWN_LAUNCHER.search(" ".join(command))):
        return command
    raise InputError(
        f"a dry run does not start {name}. For N ranks with torchrun's variables, type: "
        f"commsan dry-run --ranks N -- {shlex.join(command) or 'python train.py'}"
    )


def _program_in(words: list[str]) -> list[str]:
    index = 1
    while index < len(words) and (word := words[index]).startswith("-"):
        has_value = "=" in word or re.fullmatch(r"-[a-zA-Z]\d+", word)
        index += (
            1 if has_value or _SWITCH.fullmatch(word) else 2 + bool(_TWO_VALUES.fullmatch(word))
        )
    return words[index:]


def _check_deepspeed(words: list[str], has_ranks: bool) -> None:
    """Its launcher works on one node. It reaches others by ssh."""
    own = " ".join(words).partition(".py")[0]
    if has_ranks or re.search(r" (-H|--hostfile|--num_nodes[ =](?!-?1\b))", own):
        raise InputError(
            "a dry run starts deepspeed's launcher only on one node, and without --ranks. Type: "
            "commsan dry-run --ranks N -- python train.py ..."
        )


def stand_in() -> None:
    """Run in the place of one of NAMES that a script of the job has started."""
    try:
        command = without_starter(sys.argv[1:], LAUNCHED_VARIABLE in os.environ)
        os.execvp(command[0], command)
    except InputError as error:
        summary, _, remedy = str(error).partition(". ")
        end_with_gap(summary, remedy)
    except OSError as error:
        end_with_gap(f"cannot run {command[0]} in {sys.argv[1]}'s place: {error.strerror}")
