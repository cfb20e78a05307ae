"""Which frameworks a launch uses, and what it gives each of them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from commsan.analysis.settings.options import Option, key_of, options_in
from commsan.analysis.settings.view import JobView
from commsan.knowledge.layouts.accelerate import ACCELERATE
from commsan.knowledge.layouts.deepspeed import DEEPSPEED, DEEPSPEED_LAUNCHER
from commsan.knowledge.layouts.megatron import MEGATRON
from commsan.knowledge.layouts.schema import Framework
from commsan.knowledge.layouts.torchtitan import TORCHTITAN
from commsan.model.config import Setting
from commsan.model.launch import CALLERS_WORDS, HOLES, ConfigValues, Written, shape_of
from commsan.model.torchrun import UNKNOWN_OPTIONS

_MEGATRONS = re.compile(r"--((tensor|pipeline|expert).model.parallel.size|num.query.groups)")
_BLANK = re.compile(r"auto|[A-Z_][A-Z_0-9]+|[$<%@].*")
_PRETRAINS = r"pretrain_\w+\.py"
# Options that fill in others from somewhere that we do not read.
_READS_MORE = re.compile(r"yaml-cfg|use-.*checkpoint-args|use-mp-args.*|(.*-)?config(-file|-path)?")
# An unknown word after any other option may be further options, and not a value.
_TAKES_VALUE = re.compile(
    r"(?!no-|use-|log-.*-to-).*(paths?|dir|file|folder|model|load|save|size|iters?|samples|tokens"
    r"|interval|name|project|entity|lr|type|seed|id|port|addr|rank|len|length|layers|heads|groups"
    r"|steps|split|config|fraction|decay|degree|workers|std|beta\d|dataset|prefix|mins|deepspeed)"
)


class Entry(NamedTuple):
    """An option or a key, by the name that the user wrote."""

    spelling: str
    setting: Setting


class Given(NamedTuple):
    """What one framework is given."""

    framework: Framework
    entries: dict[str, Entry]
    is_whole: bool  # what is not among them is absent, rather than unknown
    is_open: bool = False  # words that we do not know may override them


class _Program(NamedTuple):
    """The options after the script or module."""

    options: list[Option]
    unknown: set[str]  # the words that may hold more


def given_to_frameworks(view: JobView) -> Iterator[Given]:
    program, files = _program(view), view.job.files
    is_whole, is_open = program.unknown <= {CALLERS_WORDS}, bool(program.unknown)
    flags = [o for o in program.options if o.spelling.startswith("--")]
    plain = [o for o in flags if "." not in o.spelling]
    marks = [o.spelling for o in plain if _MEGATRONS.fullmatch(o.spelling)]
    pretrains = view.runs(_PRETRAINS) and any(key_of(o.spelling) == "num-layers" for o in plain)
    if marks or pretrains:
        # Trainers that wrap Megatron write underscores, and have defaults of their own.
        is_megatron = view.runs(_PRETRAINS) or not any("_" in mark for mark in marks)
        keys = {key_of(o.spelling) for o in plain} - {"deepspeed-config"}
        is_all = is_whole and is_megatron and not any(map(_READS_MORE.fullmatch, keys))
        yield _given(MEGATRON, _flags(plain), is_all, is_open)
    if "torchtitan" in files or any(re.match(r"--\w+\..*parallel.*degree", o[0]) for o in flags):
        config = files.get("torchtitan", {})
        is_preset = any(o.spelling in ("--config", "--module") for o in plain)
        entries = [*_keys(config or {}), *map(_negated, _flags(flags))]
        yield _given(
            TORCHTITAN, entries, is_whole and config is not None and not is_preset, is_open
        )
    if config := files.get("deepspeed"):
        own = [o for o in view.launcher_options if key_of(o.spelling) == "mixed-precision"]
        dashed = [(f"--{name}", entry) for name, entry in _flags([*flags, *own])]
        entries = [*_keys(_without_blanks(config)), *dashed]
        yield _given(DEEPSPEED, entries, is_whole, False)
    if view.launcher_name == "deepspeed":
        yield _given(DEEPSPEED_LAUNCHER, _flags(view.launcher_options), False, False)
    elif view.launcher_name == "accelerate":
        yield _accelerate(view)


def _accelerate(view: JobView) -> Given:
    """A key counts under its own path, with a dot in front at the top, and as its option."""
    config = view.job.files.get("accelerate")
    flags = dict(_flags(view.launcher_options))
    entries = []
    for path, entry in _keys(config or {}):
        option = path.rpartition(".")[2]
        entries.append((option, entry))
        if option not in flags or path.startswith("deepspeed-config."):
            entries.append((path if "." in path else f".{path}", entry))
    # Launchers are often given other counts than the file that they share.
    is_open = not view.job.config.arguments or UNKNOWN_OPTIONS in view.launcher
    return _given(ACCELERATE, [*entries, *flags.items()], bool(config), is_open)


def _given(
    framework: Framework, entries: Iterable[tuple[str, Entry]], is_whole: bool, is_open: bool
) -> Given:
    """The last entry of a name counts."""
    named = {}
    for name, entry in entries:
        for old, new in framework.renamed.items():
            name = found.expand(new) if (found := re.fullmatch(old, name)) else name
        named[name] = entry
    return Given(framework, named, is_whole, is_open)


def _flags(options: Iterable[Option]) -> list[tuple[str, Entry]]:
    return [(key_of(o.spelling), Entry(o.spelling, o.value)) for o in options]


def _keys(config: ConfigValues) -> list[tuple[str, Entry]]:
    return [(key_of(key), Entry(key, setting)) for key, setting in config.items()]


def _without_blanks(config: ConfigValues) -> ConfigValues:
    """The trainer fills in DeepSpeed's "auto", and a script fills in a template's CAPITALS."""
    return {
        key: Setting(None, one.site) if _BLANK.fullmatch(one.value or "") else one
        for key, one in config.items()
    }


def _negated(named: tuple[str, Entry]) -> tuple[str, Entry]:
    """torchtitan turns `--table.key` off with `--table.no-key`."""
    name, entry = named
    if ".no-" not in name:
        return named
    off = Written("false", entry.setting.site, "false")
    return name.replace(".no-", "."), Entry(entry.spelling, off)


def _program(view: JobView) -> _Program:
    words = view.job.config.arguments
    shapes = [shape_of(word) for word in words]
    starts = [i + 1 for i, shape in enumerate(shapes) if shape.endswith(".py")]
    starts += [i + 2 for i, shape in enumerate(shapes) if shape == "-m"][-1:]
    start = min(starts, default=view.after_program)
    options = list(options_in(words[start:]))
    explained = {
        index
        for option in options
        for index in option.words
        if len(option.words) == 1 or _TAKES_VALUE.fullmatch(key_of(option.spelling))
    }
    rest = (shape for index, shape in enumerate(shapes[start:]) if index not in explained)
    return _Program(options, {s for s in rest if re.match(rf"-*[{HOLES}][^/]*$|-.*[{HOLES}]", s)})
