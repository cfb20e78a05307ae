"""Deadlines for steps that a stuck file system or driver can hold beyond any signal's reach."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

STEP_S = 10.0


class Missed(Exception):
    """Something could not be had. The message says why."""


def within(seconds: float, work: Callable[[], Result]) -> Result:
    """Return what `work` returns, or raise `Missed`."""
    (outcome,) = each_within(seconds, lambda _: work(), [None])
    if isinstance(outcome, Missed):
        raise outcome
    return outcome


def each_within(
    seconds: float, work: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result | Missed]:
    """Work on all items at once. A thread that is late is left behind."""

    def attempt(item: Item, future: Future[Result | Missed]) -> None:
        try:
            future.set_result(work(item))
        except Missed as missed:
            future.set_result(missed)
        except OSError as error:
            future.set_result(Missed(error.strerror or str(error)))
        except Exception as error:
            future.set_exception(error)

    deadline = time.monotonic() + seconds
    started = []
    for item in items:
        future: Future[Result | Missed] = Future()
        thread = threading.Thread(target=attempt, args=(item, future), daemon=True)
        thread.start()
        started.append((thread, future))
    for thread, _ in started:
        thread.join(max(deadline - time.monotonic(), 0))
    return [future.result() if future.done() else _late(seconds) for _, future in started]


def run_tool(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Unlike `subprocess.run`, this does not wait for a tool that cannot be killed."""
    tool = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )
    try:
        output, errors = tool.communicate(timeout=STEP_S)
    except subprocess.TimeoutExpired:
        tool.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            tool.wait(1)
        raise _late(STEP_S) from None
    return subprocess.CompletedProcess(command, tool.returncode, output, errors)


def _late(seconds: float) -> Missed:
    return Missed(f"no answer within {seconds:g} s")
