"""Gathers the launches and the faults of syntax in one file, and in those that it reads."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from commsan.model.config import JobConfig, Setting
from commsan.model.finding import Gap, Site
from commsan.model.launch import (
    HOLES,
    ConfigKind,
    ConfigValues,
    Fact,
    IgnoreComment,
    JobSpec,
    Written,
)
from commsan.readers.encoding import decode
from commsan.readers.scripts.scope import Binding, Scope, Words
from commsan.readers.scripts.text import Text
from commsan.readers.source import Unreadable

LARGEST_FILE = 2**20
_MOST_STEPS = 40_000
_MOST_LAUNCHES = 500
_IGNORE_COMMENT = re.compile(r"#\s*commsan:\s*ignore(?:\[([^\]]*)\])?")
_HARDWARE_HINTS: dict[Fact, re.Pattern[str]] = {
    "infiniband": re.compile(r"(?i)/dev/infiniband|rdma/\w*(ib|hca)|nvidia\.com/mlnx"),
    "blackwell": re.compile(r"(?i)(?<![a-z0-9])(g?b[123]00|blackwell)(?![a-z0-9])"),
}


@dataclass
class ScriptContext:
    """What the readers of one checked file share, and the launches that they have found."""

    folder: Path  # of the file that was asked for
    jobs: list[JobSpec] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    syntax_errors: list[tuple[Site, str]] = field(default_factory=list)
    ignore_comments: list[IgnoreComment] = field(default_factory=list)
    written: dict[str, Text] = field(default_factory=dict)  # files that the script itself writes
    configs: set[Path] = field(default_factory=set)  # frameworks' files that its launches name
    used: set[str] = field(default_factory=set)  # variables that the script expands
    open_ended: bool = True  # the last program, if any, may be a launcher that we do not know
    # Launches such as `NOTES=first try`, which may be no more than a value with a space in it.
    doubtful_launches: int = 0
    # Programs that may be the job, until a launcher shows that they only prepared for it.
    _possible_jobs: list[JobSpec] = field(default_factory=list)
    _hardware: dict[Fact, Setting] = field(default_factory=dict)
    _unexported: dict[str, Binding] = field(default_factory=dict)
    _steps: int = 0

    @property
    def job_may_follow(self) -> bool:
        """Say whether the script may only prepare for a job, so that its last settings count."""
        return self.open_ended and len(self.jobs) <= self.doubtful_launches

    def count_steps(self, cost: int = 1) -> None:
        """Count work done, so that loops and scripts that start scripts cannot run for ever."""
        self._steps += cost
        if self._steps > _MOST_STEPS or len(self.jobs) + len(self._possible_jobs) > _MOST_LAUNCHES:
            raise Unreadable("is too involved to follow to its end")

    def gap(self, site: Site | None, summary: str) -> None:
        gap = Gap(
            file=site.file if site else "", summary=f"line {site.line if site else 0} {summary}"
        )
        if gap not in self.gaps:
            self.gaps.append(gap)

    def not_understood(self, lines: Sequence[Text], expected: str) -> None:
        """Make one gap of the lines of a file that are not what its format expects."""
        if lines:
            more = f", as were {len(lines) - 1} more" if lines[1:] else ""
            self.gap(lines[0].site, f"is not {expected} and was left out{more}")

    def take(self, name: str, stream: BinaryIO) -> Text:
        """Decode a file as it may have been saved, and note its inline comments."""
        content = stream.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise Unreadable("is over 1 MiB, which is too large for a job script")
        text = Text.of_file(name, _decoded(content))
        self._steps += 100 + len(text) // 200
        start = 0
        for number, line in enumerate(text.chars.split("\n"), 1):
            alone = line.lstrip().startswith("#")
            if found := _IGNORE_COMMENT.search(line):
                subjects = tuple((found[1] or "").replace(",", " ").split())
                self.ignore_comments.append(IgnoreComment(name, number + alone, subjects))
            for fact, hint in _HARDWARE_HINTS.items():
                said = not alone or line.startswith("#SBATCH")
                if said and hint.search(line) and (site := text[start : start + 1].site):
                    self._hardware.setdefault(fact, Setting("yes", site))
            start += len(line) + 1
        return text

    def as_written(self, name: Text) -> Text | None:
        """Return a file that the script itself has written."""
        bare = name.chars.removeprefix("./")
        return next((self.written[n] for n in (bare, f"./{bare}") if n in self.written), None)

    def open(self, name: Text, above: int = 0) -> Text | None:
        """Read a file that the script names. An unknown folder is taken for the script's own.

        The name may also be relative to one of the `above` folders that hold that one.
        """
        if (document := self.as_written(name)) is not None:
            return document
        tail = re.split(f"[{HOLES}]", name.chars)[-1]
        if tail != name.chars and not tail.startswith("/"):
            return None
        relative = tail if tail == name.chars else tail.lstrip("/")
        here = Path(name.site.file).parent if name.site else self.folder
        parents = (Path(os.path.normpath(here / ("../" * n))) for n in range(1, above + 1))
        for path in (folder / relative for folder in (here, self.folder, Path(), *parents)):
            try:
                if path.is_file():
                    with path.open("rb") as stream:
                        return self.take(str(path), stream)
            except (OSError, ValueError, Unreadable):
                continue
        return None

    def launch(
        self,
        scope: Scope,
        words: Words = (),
        is_certain: bool = True,
        files: dict[ConfigKind, ConfigValues | None] | None = None,
    ) -> None:
        variables: dict[str, Setting] = {}
        alternatives: list[tuple[str, Setting]] = []
        self._steps += len(scope.variables) // 4
        for name, binding in scope.variables.items():
            if binding.exported and binding.items:
                variables[name] = _setting(binding)
                alternatives += [(name, _setting(option, True)) for option in binding.options]
        facts = scope.facts | self._hardware
        config = JobConfig(
            variables=variables,
            versions=dict(scope.versions),
            arguments=tuple(word.setting() for word in words),
            image=scope.image,
            complete=scope.complete,
        )
        job = JobSpec(
            config=config, facts=facts, alternatives=tuple(alternatives), files=files or {}
        )
        self.open_ended = False
        if is_certain:
            self._possible_jobs.clear()
        (self.jobs if is_certain else self._possible_jobs).append(job)

    def note_unexported(self, scope: Scope) -> None:
        """Note the shell variables that a program started now does not inherit."""
        self._unexported |= {
            name: one for name, one in scope.variables.items() if one.items and not one.exported
        }

    def finish(self) -> None:
        self.jobs += self._possible_jobs
        passed = {name for job in self.jobs for name in job.config.variables} | self.used
        idle: dict[str, Setting] = {
            name: _setting(one) for name, one in self._unexported.items() if name not in passed
        }
        self.jobs[:1] = [replace(job, unexported=idle) for job in self.jobs[:1]]


def _setting(binding: Binding, tentative: bool = False) -> Written:
    return binding.text.setting(binding.site, tentative)


def _decoded(content: bytes) -> str:
    text = decode(content)
    if "\0" in text:
        raise Unreadable("is not a text file")
    return re.sub(r"\r+\n?", "\n", text).removesuffix("\x1a")
