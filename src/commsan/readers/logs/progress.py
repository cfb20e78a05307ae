"""Signs that a job went on after an error. They are looked for only while an error awaits one."""

import re
from collections import deque

WINDOW_BYTES, ENOUGH_STEPS = 48 << 10, 6

_STEP = re.compile(
    rb"(?:step|iter(?:ation)?|epoch|batch|loss)['\"]?[ :=\[#]+\d[\d.]*|\| *\d+/\d+ \[\d"
    rb"|throughput: [1-9][\d.]*|decode batch[^\n]{0,60}|\d+ - \"post [^\n]{0,60} 200"
    rb"|\n[^\n]{0,12} \d+ +\d+ +(?:float|half|int\w*) "
)
_FINISH = re.compile(
    rb"(?:training|run|job|evaluation|tests?|script) (?:is |has |was )?"
    rb"(?:complete|finished|done|succe|passed)|successfully finished|completed successfully"
    rb"|finished (?:training|successfully)|exits successfully|avg bus bandwidth|train_runtime"
    rb"|startup complete|is successful|fired up and ready|` reached\."
    rb"|(?:\n|: |all |\d )(?:done|finished|success|ok)[.!]?(?=\n)"
)
# Of those, the ones that cannot be a server's start or the end of one phase among many.
_END = re.compile(rb"training|train_runtime|` reached")
_TROUBLE = re.compile(rb"error|exception|fail|warn|timeout|timed out|file \"|nccl info|nan\b")


class ProgressSigns:
    """The latest lines of one file that show a training step, or that the job finished."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, bytes]] = deque(maxlen=64)
        self._finishes: deque[int] = deque(maxlen=64)
        self._ends: deque[int] = deque(maxlen=64)
        self._awaited = 0

    def await_after(self, line: int) -> None:
        self._awaited = line

    def scan(self, chunk: bytes, first_line: int, first_error: int | None) -> None:
        """Look near a chunk's first error, at the offset given, and at the chunk's end."""
        if not self._awaited or self.steps_after(self._awaited) >= ENOUGH_STEPS:
            return
        tail = max(0, len(chunk) - WINDOW_BYTES)
        if first_error is not None and (start := max(0, first_error - 4096)) < tail:
            self._scan(chunk, first_line, start, min(start + WINDOW_BYTES, tail))
        self._scan(chunk, first_line, tail, len(chunk))

    def steps_after(self, line: int) -> int:
        return min(ENOUGH_STEPS, len({text for number, text in self._steps if number > line}))

    def went_on(self, line: int) -> bool:
        return self.steps_after(line) > 0 or self.finished_after(line)

    def finished_before(self, line: int) -> bool:
        return bool(self._finishes) and self._finishes[0] < line

    def finished_after(self, line: int) -> bool:
        return bool(self._finishes) and self._finishes[-1] > line

    def has_ended(self, line: int) -> bool:
        """Return whether the job said before this line that training was over, and kept to it."""
        return any(end < line and not self.steps_after(end) for end in self._ends)

    def _scan(self, chunk: bytes, first_line: int, start: int, end: int) -> None:
        window = b"\n" + chunk[start:end].lower() + b"\n"
        before = first_line + chunk.count(b"\n", 0, start) - 1
        for pattern in (_STEP, _FINISH):
            number, position, taken = before, 0, -1
            for found in pattern.finditer(window):
                inside = found.end() - 1
                number += window.count(b"\n", position, inside)
                position = inside
                if inside < taken:
                    continue
                taken = window.find(b"\n", inside)
                if _TROUBLE.search(window, window.rfind(b"\n", 0, inside), taken):
                    continue
                if pattern is _FINISH:
                    self._finishes.append(number)
                    if _END.search(found[0]):
                        self._ends.append(number)
                elif not self._steps or self._steps[-1][1] != found[0]:
                    self._steps.append((number, found[0]))
