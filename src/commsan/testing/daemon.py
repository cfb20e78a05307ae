"""The process that supervises the ranks of one pytest process. It idles until there is one."""

import contextlib
import os
import select
import shutil
import socket
import sys
import time
from pathlib import Path

import msgspec

from commsan.testing.client import BUSY_FILE, INTERRUPT, Answer, Question, Settings

_PERIOD_S = 0.1
_PATIENCE_S = 10.0  # for a test to notice that its ranks have been ended


class Overseer:
    def __init__(self, connection: socket.socket, settings: Settings) -> None:
        self.settings, self.spool = settings, Path(settings.spool)
        self._connection, self._questions = connection, connection.makefile("rb", buffering=0)
        self.question: Question | None = None
        self.is_over = False

    def serve(self) -> None:
        """One episode lasts from a first rank until its test ends, or its ranks are ended."""
        episodes = []
        interrupt_at = None
        while not self.is_over:
            if any(path.name != BUSY_FILE for path in self.spool.iterdir()):
                from commsan.testing.session import Episode  # most sessions never need it

                (self.spool / BUSY_FILE).touch()
                episodes.append(Episode(self))
                episodes[-1].attend()
                interrupt_at = time.monotonic() + _PATIENCE_S
            if self.listen():
                test = self.question.test if self.question else ""
                answers = [answer for each in episodes if (answer := each.conclude(test))]
                (self.spool / BUSY_FILE).unlink(missing_ok=True)
                episodes, interrupt_at = [], None
                text = "\n\n".join(each.text for each in answers)
                self.answer(Answer(text, any(a.has_error for a in answers)) if answers else None)
            elif interrupt_at and time.monotonic() > interrupt_at and not self.is_over:
                interrupt_at = None
                if self.settings.may_interrupt:
                    os.kill(self.settings.pytest_pid, INTERRUPT)
        for each in episodes:
            each.discard()

    def listen(self) -> bool:
        """Wait a moment, and return whether a question is open."""
        if self.question is None and select.select([self._connection], [], [], _PERIOD_S)[0]:
            line = self._questions.readline()
            self.is_over = not line
            self.question = msgspec.json.decode(line, type=Question) if line else None
            return False  # ranks may have come and gone since the last look
        try:
            os.kill(self.settings.pytest_pid, 0)
        except OSError:
            self.is_over = True
        return self.question is not None

    def answer(self, answer: Answer | None) -> None:
        self.question = None
        with contextlib.suppress(OSError):
            self._connection.sendall(msgspec.json.encode(answer) + b"\n")


def main() -> None:
    settings = msgspec.json.decode(sys.argv[2], type=Settings)
    try:
        # The original stays open until this process ends, which is how pytest knows that it has.
        os.set_inheritable(int(sys.argv[1]), False)
        Overseer(socket.socket(fileno=os.dup(int(sys.argv[1]))), settings).serve()
    finally:
        shutil.rmtree(settings.spool, ignore_errors=True)
