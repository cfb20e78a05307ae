"""The supervisor's side of the sandbox: starts its keeper, and wraps the job's command."""

import contextlib
import errno
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from commsan.model.errors import InputError
from commsan.recorder.delegation import supervisor_command
from commsan.supervisor.sandbox.mount_table import is_within
from commsan.supervisor.sandbox.plan import FILES, NETWORK, Prepared
from commsan.supervisor.sandbox.refusal import refusal


class Sandbox:
    """`missing` names what the kernel could not isolate, of "files" and "network"."""

    def __init__(self, prepared: Prepared, keeper: int = 0, out: Sequence[Path] = ()) -> None:
        self.missing = tuple(each for each in (FILES, NETWORK) if each in prepared.missing)
        self._prepared, self._keeper, self._out = prepared, keeper, out

    def wrap(self, command: Sequence[str], passed_through: Iterable[Path] = ()) -> list[str]:
        """Return a command that runs this one inside. It really writes to `out` and to these."""
        if self.missing == (FILES, NETWORK):
            return list(command)
        _require_program(command[0])
        real = sorted(os.path.realpath(each) for each in (*self._out, *passed_through))
        return [*_own_command("entry", [self._keeper, self._prepared, real]), *command]


@contextlib.contextmanager
def sandbox(out: Path, accept_missing: bool, command: Sequence[str] = ()) -> Iterator[Sandbox]:
    """At the end, what the job wrote is removed, and the processes that it left are killed.

    The paths in `command` are hints as to where it will write.
    """
    with contextlib.ExitStack() as cleanup:
        if sys.platform == "linux":
            is_passed = _make_out(out, cleanup)
            keeper, prepared = cleanup.enter_context(_keeper(out, command))
            box = Sandbox(prepared, keeper, [out] if is_passed else [])
        else:
            prepared = Prepared(dict.fromkeys((FILES, NETWORK), "this is not Linux"), [])
            box = Sandbox(prepared)
        if box.missing and not accept_missing:
            raise InputError(refusal(prepared))
        yield box


def _make_out(out: Path, cleanup: contextlib.ExitStack) -> bool:
    """Return whether the job may really write there. With `--out .`, its checkpoints would stay."""
    for folder in reversed([out, *out.parents]):
        with contextlib.suppress(OSError):
            folder.mkdir()
            cleanup.callback(_remove_if_empty, folder)
    jobs_own = (os.path.realpath(each) for each in (".", os.path.expanduser("~"), "/tmp"))
    return os.path.isdir(out) and not any(
        is_within(each, os.path.realpath(out)) for each in jobs_own
    )


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _keeper(out: Path, command: Sequence[str]) -> Iterator[tuple[int, Prepared]]:
    process = subprocess.Popen(
        _own_command("keeper", os.fspath(out)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,  # Ctrl-C must not interrupt the cleaning
    )
    assert process.stdin and process.stdout
    prepared = None
    try:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(list(command)).encode() + b"\n")
        if answer := process.stdout.readline():
            prepared = Prepared(*json.loads(answer))
            yield process.pid, prepared
    finally:
        failure, errors = process.communicate(b"\n")
        if process.returncode and prepared and prepared.store:
            from commsan.supervisor.sandbox.store import remove_store  # it needs Linux

            remove_store(prepared.store)
    if not prepared:
        reason = os.fsdecode(errors).strip().rpartition("\n")[2] or f"status {process.returncode}"
        yield 0, Prepared(dict.fromkeys((FILES, NETWORK), f"its set-up failed with {reason}"), [])
    elif failure:
        raise InputError(os.fsdecode(failure))


def _own_command(module: str, argument: object) -> list[str]:
    python, *rest = supervisor_command(f"sandbox.{module}", argument)
    return [python, "-S", *rest]  # the job's sitecustomize is not for these


def _require_program(name: str) -> None:
    """Raise the usual reasons before anything is written. `entry` reports the rare ones."""
    paths = [name] if os.sep in name else [os.path.join(each, name) for each in os.get_exec_path()]
    if not any(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths):
        number = errno.EACCES if any(map(os.path.exists, paths)) else errno.ENOENT
        raise InputError(f"cannot run {name}: {os.strerror(number)}")
