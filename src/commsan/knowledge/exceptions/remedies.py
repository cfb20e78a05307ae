"""Finds the remedy for an exception. To add one, add an entry to the TOML file for its subject.

A remedy is looked up only once a line is known to be an exception and has been blamed. So, unlike
a signature, it costs the scan nothing, and cannot change which line is the root cause.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec
import rtoml

from commsan.model.frames import Frame
from commsan.model.report import Action

# The first entry that matches wins, so the catch-alls for Python's own types come last.
SUBJECTS = (
    "transient",
    "services",
    "checkpoints",
    "models",
    "serving",
    "configuration",
    "builds",
    "data",
    "files",
    "tensors",
    "python",
)
_REACH = 1000  # bounds the time that a pattern can take


class Remedy(msgspec.Struct, frozen=True, kw_only=True, eq=False, forbid_unknown_fields=True):
    """`pattern` is searched for in "Type: message", where the type may lack its module."""

    pattern: str
    within: str = ""  # a pattern for the files and functions of the traceback
    fix: tuple[str, ...]
    # Leads the fixes where other ranks got past that point. {who} stands for those that raised.
    if_only_some: str = ""
    # A report keeps no whole traceback, so an entry that needs `within` must leave this alone.
    action: Action = "fix"
    wraps: bool = False  # a library raises it in place of a lower-level error, which says less
    source: str
    example: str
    example_frame: str = ""  # a file and function that satisfy `within`


@cache
def all_remedies() -> tuple[Remedy, ...]:
    folder = Path(__file__).parent
    tables = (rtoml.load(folder / f"{subject}.toml")["remedy"] for subject in SUBJECTS)
    return msgspec.convert([entry for table in tables for entry in table], tuple[Remedy, ...])


def remedy_for(chain: Sequence[str], frames: Sequence[Frame] = ()) -> Remedy | None:
    """Return the remedy for an exception, given its line and those of any raised in handling it.

    A later exception is usually a failed clean-up, so it counts only if it is a known wrapper.
    """
    stack = " ".join(f"{frame.file} {frame.function}" for frame in frames)
    found = [_first_match(text[:_REACH], stack) for text in chain]
    wrapper = next((remedy for remedy in found[1:] if remedy and remedy.wraps), None)
    return wrapper or next(iter(found), None)


def _first_match(text: str, stack: str) -> Remedy | None:
    return next(
        (
            remedy
            for remedy in all_remedies()
            if re.search(remedy.pattern, text) and re.search(remedy.within, stack)
        ),
        None,
    )
