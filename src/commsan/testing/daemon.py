"""The process that supervises the ranks of one pytest process. It idles until there is one."""

import contextlib
import os
import shutil
import socket
import sys
import time

import msgspec

from commsan.model.errors import InputError
from commsan.readers.config import use_config
from commsan.supervisor.native.requests import serving_builds
from commsan.testing.channel import Channel
from commsan.testing.client import BUSY_FILE, INTERRUPT, Answer, Settings, files_of_ranks

_PATIENCE_S = 10.0  # for a test to notice that its ranks have been ended


def serve(channel: Channel) -> None:
    """One run lasts from a first rank until its test ends, or its ranks are ended."""
    runs = []
    interrupt_at = None
    while not channel.is_over:
        if files_of_ranks(channel.spool):
            from commsan.testing.session import SupervisedRun  # most sessions never need it

            (channel.spool / BUSY_FILE).touch()
            runs.append(SupervisedRun(channel))
            runs[-1].supervise()
            interrupt_at = time.monotonic() + _PATIENCE_S
        if channel.listen():
            test = channel.question.test if channel.question else ""
            answers = [answer for each in runs if (answer := each.conclude(test))]
            (channel.spool / BUSY_FILE).unlink(missing_ok=True)
            runs, interrupt_at = [], None
            text = "\n\n".join(each.text for each in answers)
            channel.answer(Answer(text, any(a.has_error for a in answers)) if answers else None)
        elif interrupt_at and time.monotonic() > interrupt_at and not channel.is_over:
            interrupt_at = None
            if channel.settings.may_interrupt:
                os.kill(channel.settings.pytest_pid, INTERRUPT)
    for each in runs:
        each.discard()


def main() -> None:
    settings = msgspec.json.decode(sys.argv[2], type=Settings)
    with contextlib.suppress(InputError):  # pytest has refused a bad file before starting us
        use_config(None)
    try:
        # The original stays open until this process ends, which is how pytest knows that it has.
        os.set_inheritable(int(sys.argv[1]), False)
        channel = Channel(socket.socket(fileno=os.dup(int(sys.argv[1]))), settings)
        with serving_builds(channel.spool, settings.recorder):
            serve(channel)
    finally:
        shutil.rmtree(settings.spool, ignore_errors=True)
