"""Descriptors that the job inherits, which would still lead to the real files and sockets."""

import contextlib
import fcntl
import os
import stat
from typing import NamedTuple

_OUTPUT = (1, 2)


class Inherited(NamedTuple):
    number: int
    path: str
    flags: int = os.O_RDWR
    offset: int = 0


def leading_outside() -> list[Inherited]:
    """Pipes, terminals and files that are only read stay as they are, and so does the output."""
    found = []
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if number in _OUTPUT or not os.get_inheritable(number) or os.isatty(number):
                continue
            status, flags = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL)
            kind, path = stat.S_IFMT(status.st_mode), os.readlink(f"/proc/self/fd/{number}")
            if kind == stat.S_IFREG and status.st_nlink and flags & os.O_ACCMODE != os.O_RDONLY:
                found.append(Inherited(number, path, flags, os.lseek(number, 0, os.SEEK_CUR)))
            elif kind in (stat.S_IFDIR, stat.S_IFCHR, stat.S_IFBLK):
                found.append(Inherited(number, path, flags))
            elif kind == stat.S_IFSOCK and number:
                found.append(Inherited(number, os.devnull))
    return found


def reopen(inherited: list[Inherited]) -> None:
    """Point each at its path under the present root, or else at nothing."""
    for each in inherited:
        try:
            new = os.open(each.path, each.flags)
        except OSError:
            new = os.open(os.devnull, os.O_RDWR)
        if each.offset:
            os.lseek(new, each.offset, os.SEEK_SET)
        os.dup2(new, each.number)
        os.close(new)
