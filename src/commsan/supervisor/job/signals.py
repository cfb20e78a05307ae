"""Takes the signals that are meant for the job, so that it gets each of them exactly once."""

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator

from commsan.supervisor.job import relay

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_ROUND_S = 0.1  # a scheduler signals processes one by one


class Signals:
    """Catches the supervisor's signals, and hands them to a thread that forwards them."""

    def __init__(self) -> None:
        self.ending = ""  # the name of the latest that asked the job to end
        self.endings = 0
        self.first_ending_ns: int | None = None
        self.so_far: set[int] = set()
        self._caught: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Those that are ignored, as under nohup, are left for the job to inherit."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [
            number
            for number in (relay.SIGNALS if is_main else ())
            if signal.getsignal(number) not in (signal.SIG_IGN, None)
        ]
        before = {number: signal.signal(number, self._catch) for number in numbers}
        try:
            yield
        finally:
            self._caught.put(None)
            for number, handler in before.items():
                signal.signal(number, handler)

    def pass_to(self, deliver: Callable[[int], None]) -> None:
        threading.Thread(target=self._pass_on, args=[deliver], daemon=True).start()

    def _catch(self, number: int, _: object) -> None:
        if number in ENDING:
            self.first_ending_ns = self.first_ending_ns or time.monotonic_ns()
            self.ending, self.endings = signal.Signals(number).name, self.endings + 1
        self.so_far.add(number)
        self._caught.put(number)

    def _pass_on(self, deliver: Callable[[int], None]) -> None:
        while True:
            numbers = [self._caught.get()]
            time.sleep(_ROUND_S)
            while not self._caught.empty():
                numbers.append(self._caught.get())
            # Repeats within one round count once, as the relay sees only one pending signal.
            for number in dict.fromkeys(numbers):
                if number is None:
                    return
                deliver(number)
