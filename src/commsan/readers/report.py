"""Reads a stored report."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from commsan.knowledge.masking import masked
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.report import SCHEMA, Report
from commsan.readers.documents import read_document

LIMIT_MIB = 256


def load_report(path: str | os.PathLike[str]) -> Report:
    """Open a report.json of any release, or the folder that holds one.

    Fields that this release does not know are ignored, and a section that it cannot read becomes
    a gap. Raises `InputError` where the file is no report, or its findings cannot be read.
    """
    file = Path(path, "report.json") if os.path.isdir(path) else Path(path)
    document = _parse(file)
    sections: dict[str, Any] = {}
    gaps = []
    for field in msgspec.structs.fields(Report):
        if field.name not in document:
            continue
        try:
            sections[field.name] = msgspec.convert(document[field.name], field.type, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            if field.name == "findings":
                hint = "; a newer commsan wrote it" if document["schema"] > SCHEMA else ""
                raise InputError(f"{file}: cannot read its findings: {error}{hint}") from None
            summary = f"has a '{field.name}' that this release cannot read: {error}"
            gaps.append(Gap(file=str(file), summary=summary, remedy="Upgrade commsan."))
    report = Report(**sections)
    return masked(msgspec.structs.replace(report, gaps=(*report.gaps, *gaps)))


def _parse(file: Path) -> dict[str, Any]:
    text = read_document(file, LIMIT_MIB)
    if not text.strip():
        raise InputError(f"{file}: is empty")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: is not valid JSON: {error}") from None
    if not (
        isinstance(document, dict)
        and isinstance(document.get("schema"), int | float)
        and "findings" in document
    ):
        raise InputError(f"{file}: is not a commsan report: it needs 'schema' and 'findings'")
    return document
