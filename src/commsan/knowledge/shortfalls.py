"""The errors that only a dry run has. To add one, add an entry to shortfalls.toml."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec
import rtoml

from commsan.model.frames import Frame

# What a made-up value would have to have changed, for an error to come of it.
Sensitivity = Literal["values", "sizes", "nothing"]

_REACH = 1000  # bounds the time that a pattern can take


class Shortfall(msgspec.Struct, frozen=True, kw_only=True, eq=False, forbid_unknown_fields=True):
    """`pattern` is searched for in "Type: message", where the type may lack its module."""

    pattern: str = ""
    raised_in: str = ""  # a pattern for the file of the innermost frame
    lack: str  # completes "stopped at train.py:7, as ...", with the pattern's named groups
    remedy: str
    examples: tuple[str, ...]
    example_file: str = ""  # one that satisfies `raised_in`


class Insensitive(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An error that other numbers in the same tensors would not have prevented."""

    pattern: str
    depends_on: Sensitivity
    examples: tuple[str, ...]


class Catalogue(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shortfall: tuple[Shortfall, ...]
    insensitive: tuple[Insensitive, ...]


@cache
def catalogue() -> Catalogue:
    return msgspec.convert(rtoml.load(Path(__file__).with_suffix(".toml")), Catalogue)


def shortfall_for(text: str, frames: Sequence[Frame] = ()) -> tuple[Shortfall, str] | None:
    """Return the first entry that fits an exception, and its `lack` filled in."""
    file = frames[0].file if frames else ""
    for entry in catalogue().shortfall:
        match = re.search(entry.pattern, text[:_REACH])
        if match and re.search(entry.raised_in, file):
            return entry, entry.lack.format_map(match.groupdict())
    return None


def sensitivity_of(text: str) -> Sensitivity:
    fitting = (each for each in catalogue().insensitive if re.search(each.pattern, text[:_REACH]))
    return next((each.depends_on for each in fitting), "values")
