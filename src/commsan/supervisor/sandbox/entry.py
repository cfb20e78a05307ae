"""Enters the keeper's namespaces and becomes the job's command, with the same process id."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence

from commsan.supervisor.sandbox import descriptors, kernel
from commsan.supervisor.sandbox.plan import Prepared

# With these, root could reach past its namespaces: NET_ADMIN, SYS_MODULE, SYS_RAWIO, SYS_PTRACE,
# SYS_ADMIN, SYS_BOOT, SYS_TIME and MKNOD.
_CAPABILITIES = (12, 16, 17, 19, 21, 22, 25, 27)
_NOT_STARTED = 127


def main(argument: str) -> None:
    """The command follows the argument."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    keeper, prepared, passed_through = json.loads(argument)
    command = sys.argv[3:]
    # The supervisor reads the keeper's output, and raises what it finds there as an error.
    with open(f"/proc/{keeper}/fd/1", "wb") as supervisor:
        try:
            environ = _environment_as_given()
            _enter(keeper, Prepared(*prepared), passed_through)
        except OSError as error:
            failure = f"cannot isolate the job: {kernel.describe(error)}"
        else:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            try:
                os.execvpe(command[0], command, environ)
            except OSError as error:
                failure = f"cannot run {command[0]}: {error.strerror}"
        supervisor.write(os.fsencode(failure))
    sys.exit(_NOT_STARTED)


def _environment_as_given() -> dict[bytes, bytes]:
    """Python adds LC_CTYPE to its own."""
    with open("/proc/self/environ", "rb") as file:
        pairs = (entry.partition(b"=") for entry in file.read().split(b"\0"))
        return {name: value for name, _, value in pairs if name}


def _enter(keeper: int, prepared: Prepared, passed_through: Sequence[str]) -> None:
    folder = os.getcwd()
    handles = {n: os.open(f"/proc/{keeper}/ns/{n}", os.O_RDONLY) for n in prepared.namespaces}
    inherited = descriptors.leading_outside()
    for namespace, handle in handles.items():
        kernel.join(handle, namespace)
    if prepared.root:
        _change_root(prepared, passed_through)
    os.chdir(folder)
    descriptors.reopen(inherited)
    for capability in _CAPABILITIES:
        kernel.drop_capability(capability)


def _change_root(prepared: Prepared, passed_through: Sequence[str]) -> None:
    kernel.unshare("mnt")
    for path in passed_through:
        os.makedirs(prepared.root + path, exist_ok=True)
        kernel.mount(path, prepared.root + path, kernel.BIND | kernel.RECURSIVE)
    # A job that searches its folder for checkpoints must not find them a second time.
    with contextlib.suppress(FileNotFoundError):
        kernel.mount("tmpfs", prepared.root + prepared.store, kernel.READ_ONLY, "tmpfs")
    # Unlike pivot_root, this also works on a node that runs from its initial RAM disk.
    os.chdir(prepared.root)
    kernel.mount(".", "/", kernel.MOVE)
    os.chroot(".")
