"""The job's stdout and stderr, on their way through the relay."""

import contextlib
import inspect
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import time
import tty
from pathlib import Path

from commsan.model.finding import Gap
from commsan.supervisor.job import relay

_ANSWER_S = 10.0
_SHUTDOWN_S = 2.0
_STARTING_S, _RESTARTS = 1.0, 5  # give up after this many relays in a row die this soon


class Output:
    """Starts the relay process, restarts it if it dies, and sends it requests.

    Where the relay cannot start, the job writes straight to the streams and nothing is kept.
    """

    def __init__(self, folder: Path | None, erase: str = "") -> None:
        self.ends: dict[int, int] = {}  # what the job is to write to, by the stream it stands for
        self.gaps: list[Gap] = []
        self._folder, self._erase = folder, erase
        self._spares: dict[int, _Spare] = {}
        self._watcher: threading.Thread | None = None
        self._started_at, self._early_deaths = 0.0, 0
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._requesting = threading.Lock()
        if folder:
            try:
                # Read once, as the installed files may change while the job runs.
                self._source_text = inspect.getsource(relay).encode()
                self._open_streams()
                with self._requesting:
                    self._start_relay()
            except OSError:
                self._disconnect()
                self.release_ends()
                self.close()

    def release_ends(self) -> None:
        for end in set(self.ends.values()):
            os.close(end)
        self.ends = {}

    def kept(self) -> bytes:
        parts = []
        for path in [self._folder / name for name in relay.PARTS] if self._folder else ():
            with contextlib.suppress(OSError):
                parts.append(path.read_bytes())
        return b"".join(parts)

    def bytes_so_far(self) -> int | None:
        return self._request(relay.BYTES_COPIED)

    def is_drained(self) -> bool:
        return self._request(relay.IS_DRAINED) != 0

    def went_to_group(self, number: int) -> bool:
        """Tell whether a signal that we got was sent to the whole process group."""
        seen = self._request(number)
        return number == signal.SIGINT and os.isatty(0) if seen is None else bool(seen)

    def close(self) -> None:
        self._request(relay.SHUTDOWN)
        with self._requesting:
            self._drop_spares()
        if self._watcher:
            self._watcher.join(_SHUTDOWN_S)  # longer only while its reader takes nothing

    def _request(self, request: int) -> int | None:
        with self._requesting:
            while self._control:
                try:
                    self._control.sendall(bytes([request]))
                    if request == relay.SHUTDOWN:
                        break
                    if answer := self._control.recv(relay.ANSWER_BYTES):
                        return int.from_bytes(answer, "little")
                except TimeoutError:
                    break
                except OSError:
                    pass
                self._replace_relay()
            self._disconnect()
            return None

    def _disconnect(self) -> None:
        if self._control:
            self._control.close()
            self._control = None

    def _open_streams(self) -> None:
        _hold_closed_streams()
        for target in filter(os.get_inheritable, (1, 2)):
            if self.ends and os.path.sameopenfile(1, 2):
                self.ends[2] = self.ends[1]  # one queue keeps their order
                continue
            self._spares[target] = _Spare()
            source, self.ends[target] = _terminal(target) if os.isatty(target) else os.pipe()
            try:
                self._spares[target].put(source)
            finally:
                os.close(source)

    def _start_relay(self) -> None:
        with contextlib.ExitStack() as passed:
            streams = []
            for target, spare in self._spares.items():
                if (source := spare.copy()) is not None:
                    passed.callback(os.close, source)
                    streams.append(relay.Ends(source, target, spare.holder.fileno()))
            self._control, theirs = socket.socketpair()
            self._control.settimeout(_ANSWER_S)
            passed.enter_context(theirs)
            folder = os.path.abspath(self._folder or "")
            settings = {
                "streams": streams,
                "supervisor": theirs.fileno(),
                "folder": folder,
                "erase": self._erase,
            }
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, relay.SIGNALS)
            passed.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno(), *(n for s in streams for n in (s.source, s.spare))],
                env={**os.environ, relay.SETTINGS: json.dumps(settings)},
            )
        self._started_at = time.monotonic()
        self._watcher = threading.Thread(target=self._watch, args=[self._process], daemon=True)
        self._watcher.start()
        assert self._process.stdin
        # One that has died already is replaced like any other.
        with contextlib.suppress(BrokenPipeError), self._process.stdin as source_text:
            source_text.write(self._source_text)

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        process.wait()
        with self._requesting:
            if process is self._process and process.returncode and self._spares:
                self._replace_relay()

    def _replace_relay(self) -> None:
        assert self._process
        self._disconnect()
        self._process.kill()
        status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        outcome = "and was restarted: some of the output may be missing"
        is_early = time.monotonic() - self._started_at < _STARTING_S
        self._early_deaths = self._early_deaths + 1 if is_early else 0
        try:
            if self._early_deaths > _RESTARTS:
                raise OSError
            self._start_relay()
        except OSError:
            self._disconnect()
            self._drop_spares()  # or the job would wait for ever on a full pipe
            outcome = "and could not be restarted: the job's later writes to its output failed"
        self.gaps.append(Gap(summary=f"commsan's output relay {how} {outcome}"))

    def _drop_spares(self) -> None:
        while self._spares:
            self._spares.popitem()[1].close()


class _Spare:
    """A read end in transit on a socket, where it keeps its stream open until it is discarded."""

    def __init__(self) -> None:
        self._sender, self.holder = socket.socketpair()
        self.holder.setblocking(False)

    def put(self, source: int) -> None:
        socket.send_fds(self._sender, [b"."], [source])

    def copy(self) -> int | None:
        """Return None where a relay has discarded it."""
        try:
            (source,) = socket.recv_fds(self.holder, 1, 1)[1]
        except (BlockingIOError, ValueError):
            return None
        os.set_inheritable(source, False)
        self.put(source)
        return source

    def close(self) -> None:
        self._sender.close()
        self.holder.close()


def _hold_closed_streams() -> None:
    """Keep our own files off descriptors 0 to 2, which the job still gets closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _terminal(target: int) -> tuple[int, int]:
    source, end = pty.openpty()
    tty.setraw(end)  # the real terminal still does its own translating
    relay.copy_window_size(target, source)
    return source, end
