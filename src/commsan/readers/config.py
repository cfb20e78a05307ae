"""Reads commsan.toml."""

import os
from fnmatch import filter as matching
from pathlib import Path

import msgspec
import rtoml

from commsan.knowledge.signatures.classifier import use_site_signatures
from commsan.model.errors import InputError
from commsan.model.log_signature import Signature
from commsan.model.suppression import Suppression
from commsan.readers.documents import read_document

FILE_NAME = "commsan.toml"
LIMIT_MIB = 1


class Config(msgspec.Struct, frozen=True):
    """What a site has written in commsan.toml."""

    suppressions: tuple[Suppression, ...] = ()
    signatures: tuple[Signature, ...] = ()


ConfigSource = Config | str | os.PathLike[str] | None


def use_config(source: ConfigSource) -> Config:
    """Load the file unless that has been done, and put its signatures to use in this process."""
    config = source if isinstance(source, Config) else load_config(Path(source) if source else None)
    use_site_signatures(config.signatures)
    return config


def load_config(path: Path | None) -> Config:
    """Read `path`, or else the nearest commsan.toml in the working folder or its parents."""
    path = path or _nearest()
    if path is None:
        return Config()
    try:
        document = rtoml.loads(read_document(path, LIMIT_MIB))
    except rtoml.TomlParsingError as error:
        hint = "; a backslash needs 'single quotes'" if "escape" in str(error) else ""
        raise InputError(f"{path}: is not valid TOML: {error}{hint}") from None
    for key, tables in document.items():
        if key not in ("suppress", "signature"):
            raise InputError(f"{path}: unknown key '{key}'; expected [[suppress]] or [[signature]]")
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError(f"{path}: write [[{key}]], with two brackets, above each entry")
    return Config(
        suppressions=tuple(
            _suppression(table, f"{path}: suppression {number}")
            for number, table in enumerate(document.get("suppress", ()), 1)
        ),
        signatures=tuple(
            _signature(table, f"{path}: signature {number}")
            for number, table in enumerate(document.get("signature", ()), 1)
        ),
    )


def _nearest() -> Path | None:
    try:
        here = Path.cwd()
    except OSError:  # the working folder was deleted
        return None
    candidates = (folder / FILE_NAME for folder in (here, *here.parents))
    return next((path for path in candidates if os.path.isfile(path)), None)


def _signature(table: dict[str, object], where: str) -> Signature:
    from commsan.readers.site_signatures import BadField, site_signature

    try:
        return site_signature(table)
    except BadField as error:
        raise InputError(f"{where}: {error}") from None


def _suppression(table: dict[str, object], where: str) -> Suppression:
    from commsan.knowledge.causes.catalogue import CAUSES, unknown_cause

    if not str(table.get("reason", "")).strip():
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
