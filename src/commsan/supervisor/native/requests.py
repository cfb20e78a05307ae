"""Answers the ranks' requests for the library, for as long as their supervisor runs."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from commsan.recorder.native.exchange import Exchange
from commsan.recorder.native.target import Target, Unavailable
from commsan.recorder.options import Recorder

_PERIOD_S, _URGENT_PERIOD_S = 1.0, 0.25
_ENDING_S = 2.0


@contextlib.contextmanager
def serving_builds(spool: Path, recorder: Recorder) -> Iterator[None]:
    """A build that is under way at the end is stopped."""
    stop = threading.Event()
    arguments = Exchange(spool), stop, recorder == "native"
    thread = threading.Thread(target=_serve, args=arguments, daemon=True)
    if recorder != "python":
        thread.start()
    try:
        yield
    finally:
        stop.set()
        if thread.is_alive():
            thread.join(_ENDING_S)


def _serve(exchange: Exchange, stop: threading.Event, is_urgent: bool) -> None:
    seen: set[Path] = set()
    while not stop.wait(_URGENT_PERIOD_S if is_urgent else _PERIOD_S):
        # Without an answer, the ranks go on recording in Python.
        with contextlib.suppress(OSError, TypeError, ValueError):
            for request in exchange.requests():
                if request not in seen and not stop.is_set():
                    seen.add(request)
                    _answer(exchange, Target.decode(request.read_text()), stop, is_urgent)


def _answer(exchange: Exchange, target: Target, stop: threading.Event, is_urgent: bool) -> None:
    from commsan.supervisor.native.building import obtain  # a warm cache never needs these
    from commsan.supervisor.native.children import Children

    try:
        with tempfile.TemporaryDirectory(dir=exchange.folder, ignore_cleanup_errors=True) as folder:
            built = obtain(target, Children(Path(folder), stop, is_urgent))
        exchange.deliver(target, built.library)
    except Exception as error:
        is_known = isinstance(error, Unavailable)
        reason = str(error) if is_known else f"the native recorder's build failed: {error!r}"
        if not stop.is_set():
            exchange.refuse(target, reason)
