"""Compiles a library, has it tried, and only then puts it in the cache."""

import contextlib
import fcntl
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from commsan.recorder.native import cache, toolchain
from commsan.recorder.native.target import Buildable, Target, Unavailable
from commsan.supervisor.native.children import Children, Interrupted

_LIMIT_S = 900.0
_TURN_POLL_S = 0.2
_ERROR = re.compile(r"^.*(?:\berror\b|\bld: ).*", re.MULTILINE)
_PASSING = re.compile(r"signal terminated|No space left|quota exceeded|out of memory|exhausted")

_T = TypeVar("_T", bound=Buildable)


class Built(NamedTuple):
    library: bytes
    path: Path | None  # None where the cache would not take it
    problem: str = ""  # and why


def obtain(target: Target, children: Children, retries: bool = False) -> Built:
    """Return the native recorder's library, as `obtain_with` does."""
    from commsan.supervisor.native.trial import try_out  # a launch would wait for its imports

    return obtain_with(target, toolchain.compile_command, try_out, children, retries)


def obtain_with(
    target: _T,
    compile_command: Callable[[_T], list[str]],
    try_out: Callable[[_T, bytes, Children], None],
    children: Children,
    retries: bool,
) -> Built:
    """Return the library, from the cache if it is there. Raises `Unavailable`.

    `retries`: build even if that failed lately.
    """
    with _turn(target, children.stop):
        if found := cache.find_library(target.caches, target):
            return Built(found[1], found[0])
        command = compile_command(target)
        if not retries and (reason := cache.find_failure(target.caches, target, command)):
            raise Unavailable(reason)
        try:
            library = _compile(target, command, children)
            try_out(target, library, children)
        except Unavailable as error:
            if not isinstance(error, Interrupted) and target.caches:
                with contextlib.suppress(OSError):
                    cache.store_failure(target.caches[-1], target, command, str(error))
            raise
        if not target.caches:
            return Built(library, None, f"no folder can be written; set {cache.VARIABLE}")
        try:
            return Built(library, cache.store_library(target.caches[-1], target, library))
        except OSError as error:
            return Built(library, None, f"{target.caches[-1]}: {error.strerror}")


def _compile(target: Buildable, command: list[str], children: Children) -> bytes:
    what = f"{target.title}'s build"
    output = children.folder / "library.so"
    environ = {**target.environment, "LC_ALL": "C"}
    environ.pop("LD_PRELOAD", None)  # it is meant for the job's Python
    done = children.run(what, [*command, "-o", str(output)], environ, _LIMIT_S)
    if done.status:
        first = _ERROR.search(done.stderr)
        failure = Interrupted if _PASSING.search(done.stderr) else Unavailable
        raise failure(f"{what} failed: {(first[0] if first else done.last_words)[:400]}")
    if not output.is_file():
        raise Unavailable(f"{what} failed: {command[0]} wrote no library")
    return output.read_bytes()


@contextlib.contextmanager
def _turn(target: Buildable, stop: threading.Event) -> Iterator[None]:
    """Let one of a node's supervisors build while the rest wait; `attach` starts one a rank.

    The lock only saves work. It is node-local, and one that cannot be had is done without.
    """
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            path = Path(tempfile.gettempdir(), f"commsan-build-{os.geteuid()}-{target.key}")
            lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            cleanup.callback(os.close, lock)
            deadline = time.monotonic() + _LIMIT_S
            while os.fstat(lock).st_uid == os.geteuid() and time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    cleanup.callback(path.unlink, missing_ok=True)
                    break
                if stop.wait(_TURN_POLL_S):
                    raise Interrupted(f"{target.title}'s build was stopped")
        yield
