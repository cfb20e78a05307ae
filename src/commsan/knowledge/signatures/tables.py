"""Reads the TOML files of this folder, each when it is first needed."""

from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import rtoml

from commsan.knowledge.signatures.xids import xid_entries
from commsan.model.log_signature import Signature, default_role


def read_table(name: str) -> dict[str, Any]:
    """Every `diagnose` reads all the files, and tomllib would take nine times as long."""
    return rtoml.load(Path(__file__).with_name(f"{name}.toml"))


REMEDIES: dict[str, str] = read_table("remedies")


@cache
def signatures_of(subject: str) -> tuple[Signature, ...]:
    """Return a file's entries. Its `[defaults]` hold for each that does not say otherwise."""
    document = read_table(subject)
    entries = xid_entries(document) if subject == "xids" else document["signature"]
    completed = [_completed(document.get("defaults", {}) | entry) for entry in entries]
    return msgspec.convert(completed, tuple[Signature, ...])


def _completed(entry: dict[str, Any]) -> dict[str, Any]:
    """Give an entry the role that its cause implies, and the text of each shared remedy."""
    fixes = [REMEDIES[fix[1:]] if fix.startswith("@") else fix for fix in entry.get("fix", ())]
    return {"role": default_role(entry.get("cause")), **entry, "fix": fixes}


def named(subject: str, name: str) -> Signature:
    return next(signature for signature in signatures_of(subject) if signature.name == name)
