"""Copies the job's output to where it was going, and keeps its start and its end.

This runs as a process of its own, from its source text and on the standard library alone, so
that the job's output flows whatever becomes of the supervisor. It also shows how a signal was sent:
one that reached this process too went to the whole group, and must not be forwarded to the job.

Each stream has a spare read end, which lies unreceived in a socket that the supervisor shares.
If this process is killed, the spare keeps the job's writes from failing, and the next relay reads
from it. When the real reader leaves, this process discards the spare, so that they do fail.
"""

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import socket
import termios
import threading
from typing import NamedTuple

SETTINGS = "COMMSAN_RELAY"
HEAD_BYTES, TAIL_BYTES = 2 << 20, 4 << 20
PARTS = ("output.head", "output.older", "output.newer")
SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)
# A request from the supervisor is one byte: a signal's number, or one of these.
BYTES_COPIED, IS_DRAINED, SHUTDOWN = 0, 254, 255
ANSWER_BYTES = 8
_LINE_LIMIT = 1 << 16
_LARGEST_PIPE = 1 << 20


class OutputLog:
    """Keeps the start of the output in one file, and its end in two that take turns."""

    def __init__(self, folder: str) -> None:
        self._head, self._older, self._newer = (os.path.join(folder, part) for part in PARTS)
        self._lock = threading.Lock()
        self._path, self._room = self._head, HEAD_BYTES
        for path, room in ((self._head, HEAD_BYTES), (self._newer, TAIL_BYTES)):
            with contextlib.suppress(OSError):  # they exist where an earlier relay has died
                self._path, self._room = path, room - os.path.getsize(path)

    def append(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._room <= 0:
                if self._path == self._newer:
                    os.replace(self._newer, self._older)
                self._path, self._room = self._newer, TAIL_BYTES
            self._room -= len(data)
            with open(self._path, "ab") as file:
                file.write(data)


class Ends(NamedTuple):
    """The descriptors of one stream."""

    source: int
    target: int
    spare: int  # the socket that holds the spare read end


class Stream(threading.Thread):
    """Copies the job's stdout or its stderr to where it was going, and to the log."""

    def __init__(self, ends: Ends, log: OutputLog, shutdown: int, erase: str = "") -> None:
        """`shutdown` becomes readable when the supervisor has sent SHUTDOWN.

        `erase` removes the supervisor's line of progress from a terminal, before a line begins.
        """
        super().__init__()
        self._source, self._target, self._spare = ends
        self._log, self._shutdown = log, shutdown
        self._erase = erase.encode() if os.isatty(self._target) else b""
        self._may_use_cat = True
        self.copied = 0
        self._is_busy = False
        self._drained_at: int | None = None

    def run(self) -> None:
        unfinished = b""  # only whole lines are kept, so that streams do not cut into each other
        with contextlib.suppress(OSError):  # a terminal ends in an error, and a reader may leave
            while data := self._read():
                erase = b"" if unfinished else self._erase
                lines, newline, unfinished = (unfinished + data).rpartition(b"\n")
                if len(unfinished) > _LINE_LIMIT:
                    lines, newline, unfinished = lines + newline + unfinished, b"", b""
                if lines or newline:
                    self._log.append(lines + newline)
                _write_all(self._target, erase + data)
                self.copied += len(data)
        if unfinished:
            self._log.append(unfinished + b"\n")
        with contextlib.suppress(OSError):
            os.read(self._spare, 1)
        os.close(self._source)

    def is_drained(self) -> bool:
        """Tell whether all that was written before the first such request has been passed on.

        A daemon that the job left behind may hold the stream open, or write to it, for ever.
        """
        self._drained_at = self._drained_at or self.copied + 2 * _LARGEST_PIPE
        if not self.is_alive() or self.copied >= self._drained_at:
            return True
        try:
            return not select.select([self._source], [], [], 0)[0] and not self._is_busy
        except OSError:
            return False

    def follow_window(self) -> bool:
        return copy_window_size(self._target, self._source)

    def _read(self) -> bytes:
        self._is_busy = False
        awaited = [self._source, self._shutdown] if self._may_use_cat else [self._source]
        if self._shutdown in select.select(awaited, [], [])[0] and self._has_writer():
            self._may_use_cat = False
            if _leave_to_cat(self._source, self._target):
                return b""
        self._is_busy = True
        return os.read(self._source, 1 << 16)

    def _has_writer(self) -> bool:
        """Tell whether any process can still write to it."""
        poll = select.poll()
        poll.register(self._source, select.POLLHUP)
        return not any(events & select.POLLHUP for _, events in poll.poll(0))


def _leave_to_cat(source: int, target: int) -> bool:
    """Leave a daemon's stream to `cat`, which ends with it. With no reader it would get SIGPIPE."""
    try:
        os.posix_spawn(
            shutil.which("cat", path=os.defpath) or "/bin/cat",
            ["cat"],
            {},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, source, 0),
                (os.POSIX_SPAWN_DUP2, target, 1),
                (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            ],
            setsigmask=(),
        )
    except OSError:
        return False
    return True


def _write_all(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            select.select([], [target], [])
        except BrokenPipeError:
            raise
        except OSError:
            return  # a full disk loses this output, and must not also close the job's stream


def copy_window_size(terminal: int, pty: int) -> bool:
    """Return whether the size has changed."""
    try:
        size, old = (fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)) for fd in (terminal, pty))
        fcntl.ioctl(pty, termios.TIOCSWINSZ, size)
    except OSError:
        return False
    return size != old


def _answer(request: int, streams: list[Stream]) -> int:
    if request == BYTES_COPIED:
        return sum(stream.copied for stream in streams)
    if request == IS_DRAINED:
        return sum(stream.is_drained() for stream in streams) == len(streams)
    return request in signal.sigpending() and bool(signal.sigwait([request]))


def _serve(supervisor: socket.socket, streams: list[Stream]) -> bool:
    """Answer requests. Return True on SHUTDOWN, and False if the supervisor has died."""
    with contextlib.suppress(OSError):
        while request := supervisor.recv(1):
            if request[0] == SHUTDOWN:
                return True
            supervisor.sendall(_answer(request[0], streams).to_bytes(ANSWER_BYTES, "little"))
    return False


def _main() -> None:
    """SIGNALS are blocked from the start, and stay pending until the supervisor asks for them."""
    settings = json.loads(os.environ[SETTINGS])
    log = OutputLog(settings["folder"])
    shutdown, shutdown_writer = os.pipe()
    streams = [
        Stream(Ends(*ends), log, shutdown, settings["erase"]) for ends in settings["streams"]
    ]
    for source, _, spare in settings["streams"]:
        os.set_inheritable(source, False)
        os.set_inheritable(spare, False)

    def resize(*_: object) -> None:
        if sum(stream.follow_window() for stream in streams):
            os.killpg(0, signal.SIGWINCH)  # the job may have looked before the size was copied

    signal.signal(signal.SIGWINCH, resize)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])  # for the threads to inherit
    for stream in streams:
        stream.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGWINCH])
    resize()
    with socket.socket(fileno=settings["supervisor"]) as supervisor:
        is_shut_down = _serve(supervisor, streams)
    if is_shut_down:
        # A `cat` that stays with a daemon must not hold a folder open, or end with our terminal.
        os.chdir("/")
        with contextlib.suppress(OSError):
            os.setsid()
        os.close(shutdown_writer)
    for stream in streams:
        stream.join()
    if not is_shut_down:
        shutil.rmtree(settings["folder"], ignore_errors=True)


if __name__ == "__main__":
    _main()
