"""Each variable's value, read as its library really reads it."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from commsan.analysis.settings.faults import SettingFault, make_fault
from commsan.analysis.settings.spelling import nearest
from commsan.analysis.settings.view import JobView
from commsan.knowledge.variables import (
    ALLOCATOR_OPTIONS,
    ALLOCATOR_SWITCHES,
    COVERED,
    OUT_OF_RANGE,
    Variable,
    known_variables,
)
from commsan.knowledge.versions import in_range, release
from commsan.model.finding import Severity
from commsan.model.launch import is_tentative

_YES, _NO = ("y", "yes", "t", "true", "1"), ("n", "no", "f", "false", "0")
_MEANT_ON, _MEANT_OFF = (*_YES, "on", "enable", "enabled"), (*_NO, "off", "disable", "disabled")
_RAISES = "torch raises 'Invalid value for environment variable' when it makes a process group."
_IN_BYTES = re.compile("SIZE$|BYTES$|THRESHOLD$|BUF$")
_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30}


class _BadValue(NamedTuple):
    """What is wrong with one value."""

    what: str  # reads on after NAME=value
    consequence: str
    fix: str
    severity: Severity = "warning"


class _UnknownWord(NamedTuple):
    word: str
    fix: str


def review_values(view: JobView) -> Iterator[SettingFault]:
    known = known_variables()
    for name, setting in view.each_value():
        variable, value = known.get(name), setting.value
        if variable is None or value is None or variable.kind == "text":
            continue
        if not value and (variable.reader != "torch" or name == "MASTER_PORT"):
            continue  # the others take an empty value for none
        if bad := _READERS[variable.kind](variable, value[:1000], view):
            is_guess = bool(variable.allowed) and _is_newer_than_table(variable, view)
            shown = value if re.fullmatch(r"\S{1,60}", value) else repr(value[:60])
            yield make_fault(
                "config.invalid-value",
                "note" if is_guess else bad.severity,
                "possible" if is_guess else "likely" if bad.severity == "error" else "proven",
                f"{name}={shown} {bad.what}",
                at=[setting],
                consequence=bad.consequence,
                fix=[bad.fix],
                sources=[variable.source],
                variables=[name],
            )


def _is_newer_than_table(variable: Variable, view: JobView) -> bool:
    version, covered = view.versions.get(variable.package), COVERED.get(variable.package)
    return bool(version and covered and release(version.value)[:2] > covered)


def _leading_integer(value: str, any_base: bool) -> tuple[int | None, str]:
    """Read as C's strtoll does, and return the number and the text that is left."""
    digits = r"0[xX][0-9a-fA-F]+|0[0-7]*|[0-9]+" if any_base else "[0-9]+"
    found = re.match(rf"\s*([+-]?)({digits})", value)
    if not found:
        return None, value
    base = 10 if not any_base or found[2][0] != "0" else 16 if "x" in found[2].lower() else 8
    return int(found[1] + found[2], base), value[found.end() :].strip()


def _switch_value(word: str) -> str:
    """Return "1" for a word such as "on", "0" for one such as "off", and else nothing."""
    return "1" if word.lower() in _MEANT_ON else "0" if word.lower() in _MEANT_OFF else ""


def _integer(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    name, reader = variable.name, variable.reader
    number, rest = _leading_integer(value, any_base=reader == "NCCL")
    if number is None:
        meant = _switch_value(value.strip("\"' "))
        fix = f"Set {name}={meant}." if meant else f"Set {name} to a whole number, unquoted."
        if reader == "torch":
            return _BadValue("is not a number", "torch raises an error at start-up.", fix, "error")
        if meant == "0":
            return _BadValue(
                "is read as 0", "That is what was meant, but only by luck.", fix, "note"
            )
        return _BadValue(
            "is read as 0", f"{reader} takes only a number here, and says nothing.", fix
        )
    if rest:
        unit = re.fullmatch(r"(?i)([kmg])i?b?", rest)
        whole = number * _UNITS[unit[1].lower()] if unit and _IN_BYTES.search(name) else None
        fix = f"Set {name}={whole}." if whole else f"Set {name} to a plain whole number."
        return _BadValue(
            f"is read as {number}", f"{reader} ignores all from {rest[:20]!r} on.", fix
        )
    if not variable.allowed or (reader == "NCCL" and number in (-1, -2)):  # NCCL's "not set"
        return None
    low, high = map(int, variable.allowed)
    if low <= number <= high:
        return None
    general = (f"{reader} defines no meaning for it.", f"Set {name} within that range.")
    return _BadValue(f"is outside {low} to {high}", *OUT_OF_RANGE.get(name, general))


def _boolean(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    if value.lower() in (*_YES, *_NO):
        return None
    fix = f"Set {variable.name} to {_switch_value(value) or '0 or 1'}, or unset it."
    return _BadValue("is not one of torch's booleans", _RAISES, fix, "error")


def _unknown_word(variable: Variable, words: list[str]) -> _UnknownWord | None:
    """Return the first word that the variable does not take, and what to write for it."""
    allowed = [word.lower() for word in variable.allowed]
    for word in words:
        if word.lower() not in allowed:
            close = nearest(word, variable.allowed, 1 if len(word) < 6 else 3)
            choice = close if close and len(word) > 2 else f"one of {', '.join(variable.allowed)}"
            return _UnknownWord(word[:40], f"Replace {word[:40]!r} with {choice}.")
    return None


def _word(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    if not value or (variable.name == "NCCL_DEBUG" and value.lower() in _MEANT_OFF):
        return None
    nccl = view.versions.get("nccl")
    is_old = nccl and not is_tentative(nccl) and not in_range(nccl.value or "", "2.32")
    if nccl and is_old and (variable.name, value.upper()) == ("NCCL_DEBUG", "ATTN"):
        what = f"is not a value that NCCL {nccl.value} knows"
        return _BadValue(what, "NCCL logs nothing.", "Set NCCL_DEBUG=WARN.")
    if not (unknown := _unknown_word(variable, [value])):
        return None
    what = f"is not a value that {variable.reader} knows"
    if variable.name == "TORCH_DISTRIBUTED_DEBUG":
        return _BadValue(what, "Importing torch fails.", unknown.fix, "error")
    effect = "NCCL logs nothing." if variable.name == "NCCL_DEBUG" else "It is not acted on."
    return _BadValue(what, effect, unknown.fix)


def _level(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    return None if value.isdigit() else _word(variable, value, view)


def _words(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    unknown = _unknown_word(variable, [word for word in value.removeprefix("^").split(",") if word])
    if not unknown:
        return None
    return _BadValue(f"has the unknown word {unknown.word!r}", "NCCL skips it.", unknown.fix)


def _tuning(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    """Read NCCL_ALGO and NCCL_PROTO, as in "Ring,Tree;allreduce:^Tree"."""
    lists = [part.rpartition(":")[2].removeprefix("^") for part in value.split(";")]
    unknown = _unknown_word(variable, [word for word in ",".join(lists).split(",") if word])
    if not unknown:
        return None
    nccl = view.versions.get("nccl")
    fatal = nccl and in_range(nccl.value or "", "2.24")
    return _BadValue(
        f"has the unknown word {unknown.word!r}",
        "From 2.24 NCCL fails to start; before, it skipped the word.",
        unknown.fix,
        "error" if fatal else "warning",
    )


def _allocator(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    raises = "torch raises an error when it first allocates on a GPU."
    for option in filter(None, re.sub(r"\[[^]]*\]|\s", "", value).split(",")):
        key, colon, choice = option.partition(":")
        if not colon:
            fix = "Write each option as name:value, unquoted, such as expandable_segments:True."
            return _BadValue("has an option with no ':'", raises, fix, "error")
        if key in ALLOCATOR_SWITCHES and choice not in ("True", "False"):
            fix = f"Write {key}:{choice.lower() in _MEANT_ON}."
            return _BadValue("needs exactly True or False", raises, fix, "error")
        if key not in ALLOCATOR_OPTIONS and (close := nearest(key, ALLOCATOR_OPTIONS, 3)):
            return _BadValue(f"has the unknown option {key!r}", raises, f"Write {close}.", "error")
    return None


def _interfaces(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    if not value.startswith(("^", "=")):
        return None
    return _BadValue(
        "uses NCCL's syntax, but Gloo takes only exact names",
        "Making a Gloo group fails with 'Unable to find address'.",
        "Give the interface's whole name, such as eth0.",
    )


def _devices(variable: Variable, value: str, view: JobView) -> _BadValue | None:
    devices = value.split(",")
    if len(set(devices)) == len(devices):
        return None
    return _BadValue("names a GPU twice", "CUDA refuses the list.", "Name each GPU once.")


_READERS: dict[str, Callable[[Variable, str, JobView], _BadValue | None]] = {
    "int": _integer,
    "bool": _boolean,
    "word": _word,
    "level": _level,
    "words": _words,
    "tuning": _tuning,
    "allocator": _allocator,
    "interfaces": _interfaces,
    "devices": _devices,
}
