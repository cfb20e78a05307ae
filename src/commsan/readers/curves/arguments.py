"""The arguments that frameworks print as they start, with secrets left out."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from commsan.model.config import Setting
from commsan.model.finding import Site
from commsan.model.secrets import is_secret_name, mask

CUES = (" ..", "arguments(", "namespace(", "configs: {", "torchrun ", "torch.distributed.", "cmd =")
MAX_ARGUMENTS, MAX_VALUE, MAX_BLOCK_LINES = 20_000, 2000, 2000

# Megatron and DeepSpeed. A package's version in ds_report looks the same, but has several words.
_DOTTED = re.compile(r"(?:^|[\]:] )\s*([a-z][a-z0-9_]*) \.{2,} (.*)$")
_ASSIGNED = re.compile(r"^(\w+)=(.*),$")
_LAUNCH = re.compile(
    r"^(?:\++ |.*\bcmd = )"
    r"(.*(?:torchrun|torch\.distributed\.(?:run|launch)|deepspeed\.launcher)\b.*)"
)
_KEYWORD = re.compile(r"(?:^|, )([a-z_]\w*)=")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def is_secret(name: str, value: str) -> bool:
    return is_secret_name(name) or mask(value) != value


class Arguments:
    """Keeps the last value of each, which is the last attempt's."""

    def __init__(self) -> None:
        self.named: dict[str, Setting] = {}
        self._json: list[str] | None = None
        self._start = Site(file="", line=0)
        self._lines_left = 0

    @property
    def in_block(self) -> bool:
        return self._lines_left > 0

    def read(self, body: str, file: str, line: int) -> None:
        """`body` is a line without its prefixes."""
        site = Site(file=file, line=line)
        if self.in_block:
            self._lines_left -= 1
            self._read_block(body, site)
        elif body.endswith(("TrainingArguments(", "Running with configs: {")):
            self._json = ["{"] if body.endswith("{") else None
            self._start, self._lines_left = site, MAX_BLOCK_LINES
        elif found := _DOTTED.search(body):
            self._keep(found[1], found[2], site)
        elif "Namespace(" in body:
            inner = body.partition("Namespace(")[2].removesuffix(")")
            _, *words = _KEYWORD.split(inner)
            for name, value in zip(words[::2], words[1::2], strict=True):
                self._keep(name, value, site)
        elif found := _LAUNCH.match(body):
            for name, value in _flags(found[1]):
                self._keep(name, value, site)

    def _read_block(self, body: str, site: Site) -> None:
        if self._json is not None:
            if body.lstrip().startswith(('"', "}", "]")) or body.startswith("    "):
                self._json.append(body)
            if body.strip() == "}" and (document := _parsed(self._json)) is not None:
                self._lines_left = 0
                for name, value in _flattened(document):
                    self._keep(name, value, self._start)
        elif found := _ASSIGNED.match(body):
            self._keep(found[1], found[2], site)
        elif body.strip() == ")":
            self._lines_left = 0

    def _keep(self, name: str, value: str, site: Site) -> None:
        room = name in self.named or len(self.named) < MAX_ARGUMENTS
        value = _ADDRESS.sub("", value.strip()[:MAX_VALUE])
        if room and not is_secret(name, value):
            self.named[name] = Setting(value, site)


def _parsed(lines: list[str]) -> dict[str, Any] | None:
    """Return the block once its braces close. Peeling a label can take the indent with it."""
    if sum(line.endswith("{") - line.lstrip().startswith("}") for line in lines):
        return None
    try:
        return dict(json.loads("".join(lines)))
    except (ValueError, RecursionError):  # the ranks' copies are interleaved
        return {}


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, str(value)


def _flags(command: str) -> Iterator[tuple[str, str]]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            if not equals:
                value = "True" if following.startswith("--") else following
            yield name.replace("-", "_"), value
