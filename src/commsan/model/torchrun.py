"""Reads torchrun's command line, and tells its own options from those of the program."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from commsan.model.launch import HOLES

_COMMAND = re.compile(r"torchrun|ft_launcher|torch\.distributed\.(run|launch)")
_SWITCHES = ("standalone", "module", "no-python", "run-path", "use-env", "virtual-local-rank")
_OPTIONS = (
    *_SWITCHES,
    *("nnodes", "nproc-per-node", "node-rank", "master-addr", "master-port", "local-addr"),
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "max-restarts", "monitor-interval"),
    *("start-method", "event-log-handler", "role", "log-dir", "redirects", "tee", "logs-specs"),
    *("local-ranks-filter", "duplicate-stdout-filters", "duplicate-stderr-filters"),
    *("numa-binding", "signals-to-handle", "shutdown-timeout"),
)
_SHORT = {"m": "module", "r": "redirects", "t": "tee"}
_OPTION = re.compile(r"(?s)--(?P<long>[\w-]+)(?:=(?P<value>.*))?|-(?P<short>[a-z])=?(?P<rest>.+)?")

UNKNOWN_OPTIONS = "unknown"  # the name given to a word, such as $ARGS, that may hold any options


class TorchrunOption(NamedTuple):
    """One of torchrun's own options."""

    name: str  # in full and with hyphens, however it was written
    value: str  # empty for a switch
    words: slice  # where it stands in the command


class TorchrunCommand(NamedTuple):
    """The part of a command line that belongs to torchrun."""

    start: int  # the index of the word that names torchrun
    options: list[TorchrunOption]


def parse_torchrun(words: Sequence[str]) -> TorchrunCommand | None:
    """Return None for a command that does not start torchrun. Words may have unknown parts."""
    start = _start(words)
    if start is None:
        return None
    options: list[TorchrunOption] = []
    # A word that a script does not give may be the program, and then the rest are its arguments.
    before_program: list[TorchrunOption] | None = None
    index = start + 1
    while index < len(words):
        option = _option(words, index)
        if option is None:
            return TorchrunCommand(start, options)
        if before_program and not _is_launcher_option(option.name):
            break
        options.append(option)
        if option.name == UNKNOWN_OPTIONS:
            before_program = options.copy()
        index = option.words.stop
    return TorchrunCommand(start, before_program or options)


def torchrun_options(words: Sequence[str]) -> dict[str, str] | None:
    """Return the value of each of torchrun's options. The last of a name counts."""
    command = parse_torchrun(words)
    return {option.name: option.value for option in command.options} if command else None


def _start(words: Sequence[str]) -> int | None:
    after_script = False
    for index, word in enumerate(words):
        # In `python submit.py --launcher torchrun`, it is only an option's value.
        is_value = after_script and words[index - 1].startswith("-") and words[index - 1] != "--"
        if _COMMAND.fullmatch(word.rpartition("/")[2]) and not is_value:
            return index
        after_script = after_script or word.endswith(".py")
    return None


def _option(words: Sequence[str], index: int) -> TorchrunOption | None:
    """Return the option that starts at a word, or None where that word is the program."""
    word = words[index]
    if not (found := _OPTION.fullmatch(word)):
        may_be_options = any(hole in word for hole in HOLES) and not word.endswith(".py")
        unknown = TorchrunOption(UNKNOWN_OPTIONS, word, slice(index, index + 1))
        return unknown if may_be_options else None
    if found["short"]:
        name, value = _SHORT.get(found["short"], found["short"]), found["rest"]
    else:
        name, value = _in_full(found["long"].replace("_", "-")), found["value"]
    following = words[index + 1] if index + 1 < len(words) else "-"
    if value is None and name not in _SWITCHES and not following.startswith("-"):
        return TorchrunOption(name, following, slice(index, index + 2))
    return TorchrunOption(name, value or "", slice(index, index + 1))


def _in_full(name: str) -> str:
    """argparse accepts the start of an option's name, such as --nproc, where only one fits."""
    fitting = [option for option in _OPTIONS if option.startswith(name)]
    return fitting[0] if len(fitting) == 1 else name


def _is_launcher_option(name: str) -> bool:
    return name in (*_OPTIONS, UNKNOWN_OPTIONS) or name.startswith("ft-")
