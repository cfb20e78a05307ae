"""Shows how far a dry run has come: in place on a terminal, and otherwise now and then."""

import contextlib
from typing import TextIO

from commsan.model.dry_run import DryRun
from commsan.model.words import counted, gigabytes
from commsan.render.plain import wants_colour, write_line

_FIRST_LINE_S, _LONGEST_PAUSE_S = 10.0, 60.0
_HINT_AFTER_STEPS = 3
_HINT = "commsan: the job runs to its end; --steps N would stop it after N steps"
_NO_STEPS = "commsan: no torch optimizer has stepped yet; if none does, --steps cannot end the job"
_ERASE = "\x1b[K"  # from the cursor to the end of its line
# The cursor stays where it was, so that the job's next output erases the text and takes its place.
_IN_PLACE = f"\x1b7\x1b[?7l{{}}{_ERASE}\x1b[?7h\x1b8"


class ProgressLine:
    def __init__(self, stream: TextIO, step_limit: int | None) -> None:
        self._stream, self._step_limit = stream, step_limit
        self.erasure = _ERASE if wants_colour(stream) else ""
        self._due_s = _FIRST_LINE_S
        self._hint = _NO_STEPS if step_limit else _HINT

    def show(self, covered: DryRun, spare: int, elapsed_s: float) -> None:
        text = f"commsan: {self._phrase(covered, spare)}, {elapsed_s:,.0f} s"
        with contextlib.suppress(OSError, ValueError):
            if self._hint and self._may_never_end(covered, elapsed_s):
                write_line(self.erasure + self._hint, self._stream)
                self._hint = ""
            if self.erasure:
                self._write(_IN_PLACE.format(text))
            elif elapsed_s >= self._due_s:
                self._due_s = elapsed_s + min(elapsed_s, _LONGEST_PAUSE_S)
                write_line(text, self._stream)

    def erase(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._write(self.erasure)

    def _may_never_end(self, covered: DryRun, elapsed_s: float) -> bool:
        if self._step_limit:
            return elapsed_s >= _LONGEST_PAUSE_S and bool(covered.calls) and not covered.steps
        return elapsed_s >= _FIRST_LINE_S and covered.steps >= _HINT_AFTER_STEPS

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()

    def _phrase(self, covered: DryRun, spare: int) -> str:
        memory = f"{gigabytes(spare)} free"
        if not covered.ranks:
            return f"no rank has started yet, {memory}"
        ranks = f"{covered.ranks:,} of {counted(covered.size, 'rank')}"
        steps = counted(covered.steps, "step")
        if self._step_limit:
            steps = f"{covered.steps:,} of {counted(self._step_limit, 'step')}"
        return f"{ranks}, {steps}, {counted(covered.calls, 'call')}, {memory}"
