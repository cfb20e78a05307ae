"""Reads the TOML files of this folder, each when it is first needed."""

from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import rtoml

from commsan.knowledge.signatures.xids import xid_entries
from commsan.model.log_signature import Signature


def read_table(name: str) -> dict[str, Any]:
    """Every `diagnose` reads all the files, and tomllib would take nine times as long."""
    return rtoml.load(Path(__file__).with_name(f"{name}.toml"))


REMEDIES: dict[str, str] = read_table("remedies")


@cache
def signatures_of(subject: str) -> tuple[Signature, ...]:
    document = read_table(subject)
    entries = list(xid_entries(document)) if subject == "xids" else document["signature"]
    for entry in entries:
        fixes = entry.get("fix", ())
        entry["fix"] = [REMEDIES[fix[1:]] if fix.startswith("@") else fix for fix in fixes]
    return msgspec.convert(entries, tuple[Signature, ...])


def named(subject: str, name: str) -> Signature:
    return next(signature for signature in signatures_of(subject) if signature.name == name)
