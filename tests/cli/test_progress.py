import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

SCRIPT = """
from commsan.cli import progress
progress._QUIET_FOR_S = {quiet}
with progress.reading_progress() as advance:
    if advance:
        advance(25_000_000, 100_000_000)
"""


def stderr_of(quiet, terminal):
    ours, theirs = pty.openpty() if terminal else os.pipe()
    command = [sys.executable, "-c", SCRIPT.format(quiet=quiet)]
    environment = os.environ | {"TERM": "xterm"}
    assert subprocess.check_output(command, stderr=theirs, env=environment) == b""
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how a terminal says that it has ended
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    return shown


def test_long_read_shows_a_bar_on_a_terminal():
    assert b"25.0/100.0 MB" in stderr_of(quiet=-1, terminal=True)


@pytest.mark.parametrize(("quiet", "terminal"), [(1000, True), (-1, False)])
def test_short_read_or_a_pipe_shows_nothing(quiet, terminal):
    assert stderr_of(quiet, terminal) == b""
