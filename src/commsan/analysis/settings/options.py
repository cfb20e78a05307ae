"""The options on a command line, and which of them belong to accelerate or deepspeed."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from commsan.model.config import Setting
from commsan.model.launch import CALLERS_WORDS, HOLES, Written, is_tentative, lines_of, shape_of

_OPTION = re.compile(r"(?s)(--?|\+*(?=[\w.]+=))([A-Za-z][\w.-]*)(?:=(.*))?")
_LAUNCHER = re.compile(r"(accelerate)(?:-launch|\.commands\.\w+)?|(deepspeed)")
_LAUNCHERS_SWITCH = re.compile(
    r"-[mq]|--(module|quiet|debug|cpu|tpu|multi.gpu|same.network|force.multi|save.pid|no[-_].*"
    r"|(dynamo.|tpu.|fp8.)?use[-_].*|enable.cpu.affinity|elastic.training|bind.cores.to.rank"
    r"|downcast.bf16|tpu.cluster)"
)


class Option(NamedTuple):
    """One option with its value, which is "" for a switch."""

    spelling: str  # as it is written, with its dashes
    value: Written
    words: range


class LauncherCommand(NamedTuple):
    """The part of a command line that belongs to accelerate or deepspeed."""

    name: str
    options: list[Option]
    is_whole: bool  # no unknown word may hold more options


def key_of(spelling: str) -> str:
    """Return "model.tp-size" for --model.tp_size."""
    return spelling.lstrip("-+").replace("_", "-")


def flag_name(option: str) -> str:
    """Return "tp-size" for --tp_size, as for model.tp_size."""
    return key_of(option).rpartition(".")[2]


def options_in(words: Sequence[Setting]) -> Iterator[Option]:
    """Yield each `--name value`, `--name=value` and `a.name=value`."""
    end = 0
    for index, word in enumerate(words):
        if index >= end and (found := _OPTION.fullmatch(shape_of(word))):
            shape, end = found[3], index + 1
            if shape is None:
                following = shape_of(words[end]) if end < len(words) else "-"
                is_value = not re.match(rf"-(?!\d+$)|{CALLERS_WORDS}$", following)
                shape, end = (following, end + 1) if is_value else ("", end)
            yield Option(found[1] + found[2], written(shape, words[index:end]), range(index, end))


def written(shape: str, words: Sequence[Setting]) -> Written:
    """Return an option's value, with the lines of the words that it was made from."""
    value = None if any(hole in shape for hole in HOLES) else shape
    return Written(value, words[0].site, shape, lines_of(*words), any(map(is_tentative, words)))


def parse_launcher(words: Sequence[Setting]) -> LauncherCommand | None:
    """Find accelerate or deepspeed, whose own options end at the script or module."""
    for start, word in enumerate(words):
        name = shape_of(word).rpartition("/")[2]
        if name.endswith(".py"):
            break
        is_value = start > 0 and re.fullmatch("--.+", shape_of(words[start - 1]))
        if (found := _LAUNCHER.fullmatch(name)) and not is_value:
            return LauncherCommand(found[1] or found[2], *_own_options(words[start + 1 :]))
    return None


def _own_options(words: Sequence[Setting]) -> tuple[list[Option], bool]:
    options: list[Option] = []
    unknown: list[int] = []  # for each unknown word, the number of options before it
    index = 0
    while index < len(words):
        shape = shape_of(words[index])
        width = 1 if _LAUNCHERS_SWITCH.fullmatch(shape) else 2
        if shape.startswith("-") and (option := next(options_in(words[index:][:width]), None)):
            options.append(option)
            index += len(option.words)
            continue
        if not shape.strip(HOLES):
            unknown.append(len(options))
        elif shape != "launch":
            if unknown and not shape.endswith(".py"):
                break
            return options, not unknown
        index += 1
    # With no script in sight, an unknown word was the script, and what follows it is its own.
    return options[: unknown[-1]] if unknown else options, len(unknown) < 2
