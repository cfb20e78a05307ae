"""The manual page of every cause. Adding a cause is one table in one of the files here."""

import difflib
from pathlib import Path

import msgspec
import rtoml


class Cause(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    meaning: str
    confirm: tuple[str, ...]
    fix: tuple[str, ...]


def _load(name: str) -> dict[str, Cause]:
    tables = rtoml.load(Path(__file__).with_name(f"{name}.toml"))
    return {
        identifier: msgspec.structs.replace(cause, meaning=" ".join(cause.meaning.split()))
        for identifier, cause in msgspec.convert(tables, dict[str, Cause]).items()
    }


CAUSES = {**_load("program"), **_load("training"), **_load("machine"), **_load("launch")}


def similar_causes(name: str) -> list[str]:
    """Return the identifiers that a misspelt or partial one may stand for."""
    name = name.lower().replace("_", "-")
    partial = [cause for cause in CAUSES if name in cause]
    return partial or difflib.get_close_matches(name, CAUSES, n=2, cutoff=0.7)


def unknown_cause(name: str) -> str:
    """Return the message for an identifier that is not in the catalogue."""
    similar = similar_causes(name)[:4]
    hint = f"did you mean {' or '.join(similar)}?" if similar else "`commsan explain` lists them"
    return f"no cause is called '{name}'; {hint}"
