"""What a job did between its errors: it started, made steps, served requests or finished.

Only the text around errors and at the end of a file is searched, so a long log costs no more.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Literal, NamedTuple, cast

from commsan.knowledge.literals import ZEROS
from commsan.model.logs import LineOrigin, Timestamp
from commsan.readers.logs.prefixes import Prefixes

# "bar" is a redraw of a progress bar, which is never held back in a buffer as a "step" may be.
# "request" is an answer with status 200, which a server sends before it does the work.
# "finish" may end one phase among many, "ready" is a server's, and "end" is the end of training.
Kind = Literal["start", "loading", "step", "bar", "request", "finish", "ready", "end", "shutdown"]
WORK: tuple[Kind, ...] = ("step", "bar", "request")
FINISHES: tuple[Kind, ...] = ("finish", "ready", "end")

WINDOW_BYTES, ENOUGH_STEPS = 32 << 10, 6
_MOST_MARKS, _OPENING_LINES, _SHORTEST_OPENING = 4096, 24, 16

_BAR = re.compile(rb"\| *\d+/\d+ \[\d|\b\d+it \[\d")
_STEP = re.compile(
    _BAR.pattern + rb"|(?P<request>\d+ - \"post [^\n]{0,60} 200)"
    rb"|(?:step|iter(?:ation)?|epoch|batch|loss)(?:\(\w+\))?['\"]?[ :=\[#]+\d[\d.]*"
    rb"(?:\]? ?\[ *\d+|/\d+\]\[ *\d+)?"
    rb"|throughput: [1-9][\d.]*|decode batch[^\n]{0,60}"
    rb"|\n[^\n]{0,12} \d+ +\d+ +(?:float|half|int\w*) "
)
_FINISH = re.compile(
    rb"(?P<end>(?:training|fine-?tuning) (?:is |has |was )?(?:complete|finished|done|succe|took)"
    rb"|(?:finished|completed|done|end of) training|training time:? \d|train_runtime|` reached\.)"
    rb"|(?P<ready>startup complete|fired up and ready)"
    rb"|(?P<shutdown>shutdown triggered|\[shutdown\]|shutting down fastapi)"
    rb"|exit (?:status|code): +0\b|successfully completed\."
    rb"|(?:run|job|task|evaluation|tests?|script) (?:is |has |was )?"
    rb"(?:complete|finished|done|succe|passed)"
    rb"|successfully finished|completed successfully|finished successfully|exits successfully"
    rb"|avg bus bandwidth|is successful|(?:\n|: |all |\d )(?:done|finished|success|ok)[.!]?(?=\n)"
)
# What frameworks and launchers print once, as a process starts.
_STARTS = (
    *(b"nohup: ignoring input", b"setting omp_num_threads", b"setting ds_accelerator"),
    *(b"tracking run with", b"environment info", b"system environment:", b"nccl version"),
    *(b"started a local ray", b"connected to ray cluster", b"api server version", b"server_args="),
    *(b"initializing distributed", b"distributed init (rank", b"gpu available: ", b"namespace("),
    *(b"sender: lsf system", b"using world size", b"world info dict", b"seed set to"),
    b"not passed to `accelerate launch`",
)
_LOADING = re.compile(
    rb"(?:load|fetch|download|captur|generating \w+ split|tokeniz|\bmap\b|filter|resolving|scann"
    rb"|extract|pars|convert|safetensors)[^\n\r|]{0,60}\|"
)
# Summaries and Ray's held-back repeats come after the end, and a command line only asks for steps.
_NO_WORK = re.compile(
    rb"error|exception|fail|warn|timeout|timed out|file \"|nccl info|wandb: |across cluster\]"
    rb"|swanlab: |python[\d.]* |killed|terminated"
)
_LINE_END = re.compile(rb"[\r\n]")
_TROUBLE = re.compile(rb"error|exception|fail|warn|timeout|timed out|file \"|nccl info|print\(")


class Mark(NamedTuple):
    """A line that shows the job at work."""

    line: int
    kind: Kind
    token: bytes  # what tells one step from the next
    text: bytes

    @property
    def timestamp(self) -> Timestamp | None:
        return Prefixes(LineOrigin()).peel(self.line, self.text.decode(errors="replace")).timestamp


class Progress:
    """The marks of one file, in the order of their lines."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self._opening: list[bytes] = []
        self._lines: list[int] = []

    def open_with(self, chunk: bytes) -> None:
        """Remember a file's first lines. A command that is run again prints them again."""
        lines = chunk[:WINDOW_BYTES].lower().translate(ZEROS).splitlines()[:_OPENING_LINES]
        for line in lines:
            if b"traceback" in line or b'file "' in line:
                break
            is_work = _STEP.search(line) or _FINISH.search(line) or b"error" in line
            if not is_work and len(re.sub(rb"[^a-z]", b"", line)) >= _SHORTEST_OPENING:
                self._opening.append(line[:200])

    def look(self, chunk: bytes, start: int, end: int, first_line: int, last_line: int) -> None:
        """Take the marks near both ends of a stretch without errors, given its lines' numbers."""
        middle = min(end, start + WINDOW_BYTES)
        self._look(chunk[start:middle], first_line)
        if middle < end:
            self.look_back(chunk, middle, end, last_line)

    def look_back(self, chunk: bytes, start: int, end: int, last_line: int) -> None:
        text = chunk[max(start, end - WINDOW_BYTES) : end]
        self._look(text, last_line - text.count(b"\n"))

    def between(self, line: int, end: float) -> list[Mark]:
        return self.marks[bisect_right(self._lines, line) : bisect_right(self._lines, end - 1)]

    def _look(self, text: bytes, first_line: int) -> None:
        window = b"\n" + text.lower() + b"\n"
        steps = [*_work(window)]
        if len(steps) > 3 * ENOUGH_STEPS:
            del steps[2 * ENOUGH_STEPS : -ENOUGH_STEPS]
        number, position = first_line - 1, 0
        for at, kind, token in sorted([*steps, *_finishes(window), *self._starts(window)]):
            number += window.count(b"\n", position, at)
            position = at
            start, end = _line_around(window, at)
            self.marks.append(Mark(number, kind, token, text[start - 1 : end - 1][:300]))
            self._lines.append(number)
        if len(self.marks) > 2 * _MOST_MARKS:
            del self.marks[:-_MOST_MARKS], self._lines[:-_MOST_MARKS]

    def _starts(self, window: bytes) -> Iterator[tuple[int, Kind, bytes]]:
        zeroed = window.translate(ZEROS)
        for phrase in (*_STARTS, *self._opening):
            # NCCL's errors end with its version.
            if (at := zeroed.find(phrase)) >= 0 and b"error" not in _line_at(window, at):
                yield at + 1, "start", phrase


def distinct_steps(marks: list[Mark], kinds: tuple[Kind, ...] = WORK) -> int:
    return len({mark.token for mark in marks if mark.kind in kinds})


def is_winding_down(marks: list[Mark]) -> bool:
    """Return whether the job's latest word was that it had finished, or would shut down."""
    # A progress bar is drawn once more as it closes.
    kinds = (mark.kind for mark in reversed(marks[-3:]) if mark.kind not in ("bar", "loading"))
    return next(kinds, None) in ("finish", "end", "shutdown")


def has_ended(marks: list[Mark]) -> bool:
    """Return whether the job said that training was over, and kept to it."""
    ends = [index for index, mark in enumerate(marks) if mark.kind == "end"]
    return bool(ends) and not any(mark.kind in ("step", "start") for mark in marks[ends[-1] :])


def _line_around(window: bytes, at: int) -> tuple[int, int]:
    """Return the ends of the line, or of the redraw of a progress bar, that holds an offset."""
    near = max(0, at - 400)
    start = max(window.rfind(b"\n", near, at), window.rfind(b"\r", near, at), near) + 1
    found = _LINE_END.search(window, at)
    return start, found.start() if found else len(window)


def _line_at(window: bytes, at: int) -> bytes:
    start, end = _line_around(window, at)
    return window[start : min(end, at + 200)]


def _work(window: bytes) -> Iterator[tuple[int, Kind, bytes]]:
    position, last = 0, b""
    while found := _STEP.search(window, position):
        inside = found.end() - 1
        start, position = _line_around(window, inside)
        line = window[start : min(position, inside + 200)]
        # A bar's own count moves on, where the epoch before it does not.
        found = _BAR.search(line) or found
        if found[0] == last or _NO_WORK.search(line):
            continue
        last = found[0]
        if found.re is _BAR:
            yield inside, "loading" if _LOADING.search(line) else "bar", last
        else:
            yield inside, "request" if found["request"] else "step", last


def _finishes(window: bytes) -> Iterator[tuple[int, Kind, bytes]]:
    for found in _FINISH.finditer(window):
        inside = found.end() - 1
        if not _TROUBLE.search(_line_at(window, inside)):
            yield inside, cast(Kind, found.lastgroup or "finish"), b""
