"""Moves this process into new namespaces, in which it keeps its own user and group."""

import contextlib
import fcntl
import os
import socket
import struct

from commsan.supervisor.sandbox import kernel

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1


def gain_privileges() -> list[str]:
    """Get a mount namespace, and return the namespaces made.

    Root does without a user namespace where it can, as overlays then have fewer limits.
    """
    made = ["mnt"]
    try:
        kernel.unshare("mnt")
    except PermissionError:
        _new_user_namespace()
        kernel.unshare("mnt")
        made.insert(0, "user")
    # Mounts that appeared later would be writable, and ours must not show outside.
    kernel.mount("", "/", kernel.RECURSIVE | kernel.PRIVATE)
    return made


def leave_network() -> list[str]:
    kernel.unshare("ipc")
    kernel.unshare("net")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return ["ipc", "net"]


def _new_user_namespace() -> None:
    own = {"uid_map": os.geteuid(), "gid_map": os.getegid()}
    if os.geteuid():
        kernel.unshare("user")
    else:
        _unshare_with_every_id()
    for name, number in own.items():
        if not _read(name):
            if name == "gid_map":
                _write("self", "setgroups", "deny")
            _write("self", name, f"{number} {number} 1")


def _unshare_with_every_id() -> None:
    """Root in a container writes to other users' files. Only a process outside may map them."""
    pid, (wait, release) = os.getpid(), os.pipe()
    if not (child := os.fork()):
        try:
            os.close(release)
            os.read(wait, 1)
            for name in ("uid_map", "gid_map"):
                ranges = map(str.split, _read(name).splitlines())
                with contextlib.suppress(OSError):
                    _write(str(pid), name, "".join(f"{a} {a} {count}\n" for a, _, count in ranges))
        finally:
            os._exit(0)
    try:
        kernel.unshare("user")
    finally:
        os.close(wait)
        os.close(release)
        os.waitpid(child, 0)


def maps_every_id() -> bool:
    return all(_read(name).split() == ["0", "0", "4294967295"] for name in ("uid_map", "gid_map"))


def _read(name: str) -> str:
    try:
        with open(f"/proc/self/{name}") as file:
            return file.read()
    except FileNotFoundError:  # a kernel without user namespaces
        return "0 0 4294967295"


def _write(process: str, name: str, text: str) -> None:
    with open(f"/proc/{process}/{name}", "w") as file:
        file.write(text)
