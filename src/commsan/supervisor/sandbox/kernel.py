"""The system calls that `os` lacks, in some or all of the Pythons that we serve."""

import ctypes
import os

NAMESPACES = {"user": 0x10000000, "mnt": 0x20000, "net": 0x40000000, "ipc": 0x8000000}
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 0x1, 0x2, 0x4, 0x8
REMOUNT, BIND, MOVE, RECURSIVE, PRIVATE = 0x20, 0x1000, 0x2000, 0x4000, 0x40000
_DETACH = 2
_DROP_FROM_BOUNDING_SET = 24

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, subject: str, *arguments: str | int) -> None:
    words = (os.fsencode(a) if isinstance(a, str) else ctypes.c_ulong(a) for a in arguments)
    if getattr(_libc, name)(*words):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), subject)


def unshare(namespace: str) -> None:
    _call("unshare", f"a new {namespace} namespace", NAMESPACES[namespace])


def join(descriptor: int, namespace: str) -> None:
    _call("setns", f"the {namespace} namespace", descriptor, NAMESPACES[namespace])


def mount(source: str, target: str, flags: int = 0, kind: str = "", options: str = "") -> None:
    _call("mount", f"mounting {kind or source or target}", source, target, kind, flags, options)


def unmount(target: str) -> None:
    _call("umount2", target, target, _DETACH)


def make_read_only(target: str, forbids_programs: bool) -> None:
    """In a user namespace, a mount that forbids programs may not be changed to allow them."""
    flags = REMOUNT | BIND | READ_ONLY | NO_SETUID | NO_DEVICES
    mount("", target, flags | (NO_EXEC if forbids_programs else 0))


def bind_read_only(source: str, target: str) -> None:
    mount(source, target, BIND)
    try:
        make_read_only(target, bool(os.statvfs(target).f_flag & os.ST_NOEXEC))
    except OSError:
        unmount(target)
        raise


def drop_capability(number: int) -> None:
    """Keep it from the programs that this process starts, even if they run as root."""
    _call("prctl", f"capability {number}", _DROP_FROM_BOUNDING_SET, number, 0, 0, 0)


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
