"""Reads commsan.toml."""

import os
import sys
from fnmatch import filter as matching
from pathlib import Path

import msgspec

from commsan.model.errors import InputError
from commsan.model.suppression import Suppression
from commsan.readers.documents import read_document

FILE_NAME = "commsan.toml"
LIMIT_MIB = 1


def load_suppressions(path: Path | None) -> tuple[Suppression, ...]:
    """Read `path`, or else the nearest commsan.toml in the working folder or its parents."""
    path = path or _nearest()
    if path is None:
        return ()
    document = _parse(path)
    tables = document.pop("suppress", [])
    if document:
        raise InputError(f"{path}: unknown key '{next(iter(document))}'; expected [[suppress]]")
    if not isinstance(tables, list):
        raise InputError(f"{path}: write [[suppress]], with two brackets, above each suppression")
    return tuple(
        _suppression(table, f"{path}: suppression {number}")
        for number, table in enumerate(tables, 1)
    )


def _nearest() -> Path | None:
    try:
        here = Path.cwd()
    except OSError:  # the working folder was deleted
        return None
    candidates = (folder / FILE_NAME for folder in (here, *here.parents))
    return next((path for path in candidates if os.path.isfile(path)), None)


def _parse(path: Path) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(read_document(path, LIMIT_MIB))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid TOML: {error}") from None


def _suppression(table: object, where: str) -> Suppression:
    from commsan.knowledge.causes.catalogue import CAUSES, unknown_cause

    if isinstance(table, dict) and not str(table.get("reason", "")).strip():
        raise InputError(f'{where} needs a reason, as in reason = "fixed upstream in 0.18"')
    try:
        rule = msgspec.convert(table, Suppression, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(Suppression.__struct_fields__)
        raise InputError(f"{where}: {error}; the keys are {keys}") from None
    if not matching(CAUSES, rule.cause):
        raise InputError(f"{where}: {unknown_cause(rule.cause)}")
    file, _, line = rule.file.rpartition(":")
    if file and line.isdecimal() and rule.line is None:  # a location pasted from a report
        return msgspec.structs.replace(rule, file=file, line=int(line))
    if rule.line is not None and not rule.file:
        raise InputError(f"{where} has a line but no file")
    return rule
