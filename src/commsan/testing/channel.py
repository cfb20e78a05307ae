"""The daemon's end of its connection to pytest."""

import contextlib
import os
import select
import socket
from pathlib import Path

import msgspec

from commsan.testing.client import Answer, Question, Settings

_PERIOD_S = 0.1


class Channel:
    """Holds pytest's open question, and notices when pytest has gone."""

    def __init__(self, connection: socket.socket, settings: Settings) -> None:
        self.settings, self.spool = settings, Path(settings.spool)
        self._connection, self._questions = connection, connection.makefile("rb", buffering=0)
        self.question: Question | None = None
        self.is_over = False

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
