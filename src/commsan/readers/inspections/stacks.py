"""Python stacks as py-spy and faulthandler dump them.

Neither knows of ranks. A rank comes from the file's name ("rank3.txt"), or from a line such as
"rank=3 host=node01" before the process. The "node01: " of pdsh names the host.
"""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from commsan.model.finding import Evidence
from commsan.model.frames import Frame
from commsan.model.inspections import StackSample
from commsan.model.snapshot import SampledThread
from commsan.readers.frames import find_frame
from commsan.readers.inspections.documents import documents
from commsan.readers.rank_names import global_rank_in_path, ranks_in_text
from commsan.readers.source import Unreadable

_LABEL = re.compile(r" *(?!(?i:rank|host|hostname):)([\w.-]{1,80}): ?(.*)")
_PROCESS = re.compile(r"Process (\d{1,9}): ")
_SPY_THREAD = re.compile(r'Thread (?:0x)?[0-9A-Fa-f]+(?: \([^)]*\))?(?:: "(.*)")?$')
_SPY_FRAME = re.compile(r"(.+?) \(([^()]*?)(?::(\d{1,9}))?\)$")
_FAULT_THREAD = re.compile(
    r"(?:(?:Current t|T)hread 0x[0-9a-f]+|Stack) (?:\[(.*)\] )?\(most recent call first\):"
)
_FAULT_OTHER = re.compile(r"Timeout \([\d:.]+\)!|<no Python frame>|Garbage-collecting|\.\.\.$")
_HOST = re.compile(r"\bhost(?:name)?[ =:]+([\w.-]+)", re.IGNORECASE)
_SPY_JSON = re.compile(r'\s*\[\s*\{\s*"pid"\s*:\s*\d+,\s*"thread_id"')
_PREAMBLE_LINES = 5
_LONGEST_HEADING = 80


def parser_for(head: str) -> Callable[[str, str], Iterator[StackSample]] | None:
    if _SPY_JSON.match(head):
        return parse_json
    labelled = map(_split_label, head.split("\n")[:-1])
    lines = [text.strip() for _, text in labelled if text.strip()]
    if any(map(_PROCESS.match, lines[:_PREAMBLE_LINES])):
        return parse_text if any(line.startswith("Python v") for line in lines) else None
    headers = all(
        _FAULT_THREAD.match(line)
        or _faulthandler_frame(line)
        or _FAULT_OTHER.match(line)
        or (len(line) < _LONGEST_HEADING and _rank_in_heading(line) is not None)
        for line in lines
    )
    return parse_text if headers and any(map(_FAULT_THREAD.match, lines)) else None


def _split_label(line: str) -> tuple[str, str]:
    match = _LABEL.match(line)
    return (match[1], match[2]) if match and not line.startswith("    ") else ("", line)


class _SpyFrame(Struct):
    name: str
    filename: str
    line: int = 0


class _SpyThread(Struct):
    pid: int
    frames: list[_SpyFrame]
    thread_name: str | None = None


class _Thread(NamedTuple):
    name: str
    frames: list[Frame]


@dataclass
class _Process:
    """One dump of one process, while its lines are read."""

    origin: Evidence
    rank: int | None
    host: str = ""
    pid: int | None = None
    threads: list[_Thread] = field(default_factory=list)

    def sample(self) -> StackSample:
        names = [thread.name for thread in self.threads]
        # py-spy names the main thread where it can; faulthandler lists it last.
        unnamed = 0 if self.pid else len(names) - 1
        main = names.index("MainThread") if "MainThread" in names else unnamed
        threads = tuple(
            SampledThread(
                name=name,
                frames=tuple(frame for frame in frames if _is_python(frame)),
                native=tuple(frame.function for frame in frames if not _is_python(frame)),
                main=number == main,
            )
            for number, (name, frames) in enumerate(self.threads)
        )
        return StackSample(
            rank=self.rank, host=self.host, pid=self.pid, threads=threads, origin=self.origin
        )


def parse_json(text: str, file: str) -> Iterator[StackSample]:
    for line, threads in documents(text, list[_SpyThread]):
        processes: dict[int, _Process] = {}
        for thread in threads:
            origin = Evidence(file=file, line=line, text=f"process {thread.pid}")
            blank = _Process(origin, global_rank_in_path(file), pid=thread.pid)
            frames = [Frame(each.filename, each.line, each.name) for each in thread.frames]
            processes.setdefault(thread.pid, blank).threads.append(
                _Thread(thread.thread_name or "", frames)
            )
        yield from (process.sample() for process in processes.values())


def parse_text(text: str, file: str) -> Iterator[StackSample]:
    by_label: dict[str, list[Evidence]] = {}
    for number, raw in enumerate(text.split("\n"), 1):
        label, line = _split_label(raw[:1000])
        by_label.setdefault(label, []).append(Evidence(file=file, line=number, text=line.strip()))
    found = False
    for label, lines in by_label.items():
        # srun's label is a task, which is a rank only where each task is one process.
        for process in _processes(
            lines, global_rank_in_path(file), "" if label.isdecimal() else label
        ):
            found = True
            yield process.sample()
    if not found:
        raise Unreadable("holds no stack")


def _processes(lines: list[Evidence], rank: int | None, host: str) -> Iterator[_Process]:
    processes: list[_Process] = []
    ended, seen = True, set[str]()
    for origin in lines:
        line = origin.text
        threads = processes[-1].threads if processes and not ended else []
        if match := _PROCESS.match(line):
            processes.append(_Process(origin, rank, host, int(match[1])))
            ended = False
        elif match := _FAULT_THREAD.match(line):
            thread = line.removeprefix("Current t").removeprefix("T")
            if ended or thread in seen:
                processes.append(_Process(origin, rank, host))
                ended, seen = False, set()
            seen.add(thread)
            processes[-1].threads.append(_Thread(match[1] or "", []))
        elif not ended and (match := _SPY_THREAD.match(line)):
            threads.append(_Thread(match[1] or "", []))
        elif threads and (frame := _faulthandler_frame(line)):
            threads[-1].frames.append(frame)
        elif line.startswith("Timeout ("):
            ended = True
        elif threads and (match := _SPY_FRAME.match(line)):
            threads[-1].frames.append(Frame(_full_name(match[2]), int(match[3] or 0), match[1]))
        elif not (threads and _is_variable(line)):
            if (stated := _rank_in_heading(line)) is not None:
                rank, ended = stated, True
            if match := _HOST.search(line):
                host = match[1]
    return (process for process in processes if process.threads)


def _is_variable(line: str) -> bool:
    """Return whether a line is one that py-spy's --locals adds, such as "rank: 3"."""
    return bool(re.match(r"\w+: ", line))


def _rank_in_heading(line: str) -> int | None:
    return next((rank.number for rank in ranks_in_text(line) if not rank.is_local), None)


def _faulthandler_frame(line: str) -> Frame | None:
    printed = find_frame(line)
    return printed.frame if printed and not printed.column and not printed.in_traceback else None


def _is_python(frame: Frame) -> bool:
    return frame.file.endswith(".py") or frame.file.startswith("<")


def _full_name(file: str) -> str:
    """py-spy shortens paths, so that the standard library would pass for the user's code."""
    package = file.partition("/")[0].removesuffix(".py")
    return f".../lib/python3/{file}" if package in sys.stdlib_module_names else file
