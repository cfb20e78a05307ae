"""The names that the job must still find, with DNS and LDAP out of reach."""

import contextlib
import grp
import os
import pwd
import socket

from commsan.supervisor.sandbox import kernel

# torch's store warns if it finds no name for a client's address, which it has in this form.
_MAPPED_LOOPBACK = "::ffff:127.0.0.1 ip6-mapped-loopback"


def provide_hosts(root: str) -> None:
    """Mount our own file in /etc under `root`, which is empty for the real one."""
    host = socket.gethostname()
    own = " ".join(dict.fromkeys([host, host.partition(".")[0]]))
    hosts = f"127.0.0.1 localhost\n127.0.0.1 {own}\n::1 localhost\n{_MAPPED_LOOPBACK}\n"
    _replace(root, "/etc/hosts", os.fsencode(hosts))


def provide_user(root: str) -> None:
    with contextlib.suppress(KeyError):
        _add(root, "/etc/passwd", *pwd.getpwuid(os.geteuid()))
    with contextlib.suppress(KeyError):
        _add(root, "/etc/group", *grp.getgrgid(os.getegid())[:3], "")


def _add(root: str, path: str, *fields: object) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        text = file.read()
        if os.fsencode(f"\n{fields[0]}:") not in b"\n" + text:
            _replace(root, path, os.fsencode(":".join(map(str, fields)) + "\n") + text)


def _replace(root: str, path: str, text: bytes) -> None:
    # Any folder will do as a mount point for a moment, and none may be writable.
    folder = f"{root}/dev"
    with contextlib.suppress(OSError):
        kernel.mount("tmpfs", folder, 0, "tmpfs")
        try:
            with open(f"{folder}/file", "wb") as file:
                file.write(text)
            kernel.mount(file.name, root + os.path.realpath(path), kernel.BIND)
        finally:
            kernel.unmount(folder)
