"""Puts together the job's root: the machine's files, each under an overlay or else read-only."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Sequence

from commsan.supervisor.sandbox import kernel
from commsan.supervisor.sandbox.copies import Copier, copy_attributes
from commsan.supervisor.sandbox.mount_table import MountTable, PathTree, is_within
from commsan.supervisor.sandbox.store import Store

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_KERNEL_SETTINGS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs")
_SPECIAL = ("/proc", "/sys", "/dev")


class View:
    """Starts from nothing, so a place that cannot be mounted is absent, and never writable.

    A socket or a FIFO that is seen through an overlay is not connected to the real one.
    """

    def __init__(
        self,
        store: Store,
        table: MountTable,
        named: Iterable[str],
        foreign: Iterable[str],
        sockets: Sequence[str],
    ) -> None:
        self._store, self._table, self._sockets = store, table, sockets
        self._named, self._foreign = PathTree(named), PathTree(foreign)
        self._copier = Copier()

    def build(self) -> None:
        self._show_folder("/")
        self._show_kernel()
        self._show_devices()

    def _target(self, path: str) -> str:
        return self._store.root + path

    def _show(self, path: str) -> None:
        """Mount it on what the view has at its path."""
        if path in _SPECIAL or path == self._store.folder:
            return
        with contextlib.suppress(OSError):  # such as another user's FUSE mount
            mode = os.lstat(path).st_mode
            if stat.S_ISDIR(mode):
                self._show_folder(path)
            elif stat.S_ISREG(mode):
                self._show_file(path)

    def _show_file(self, path: str) -> None:
        if self._copier.copy_file(path, copy := self._store.new_path()):
            kernel.mount(copy, self._target(path), kernel.BIND)
        else:
            kernel.bind_read_only(path, self._target(path))

    def _show_folder(self, path: str) -> None:
        mounts = list(self._table.next_below(path))
        if self._table.kind_at(path) == "autofs":  # its other entries cannot be mounted from here
            self._rebuild(path, [])
        elif self._overlay(path):
            for each in mounts:
                self._show(each)
        elif mounts:
            self._rebuild(path, _entries(path))
        else:
            kernel.bind_read_only(path, self._target(path))
            for socket in self._sockets:
                if is_within(socket, path):
                    with contextlib.suppress(OSError):
                        kernel.bind_read_only(os.devnull, self._target(socket))

    def _overlay(self, path: str) -> bool:
        # Before Linux 5.13, an upper layer may not lie within its lower one.
        for in_memory in (True,) if is_within(path, "/dev") else (False, True):
            try:
                self._store.overlay(
                    path, self._target(path), lambda upper: self._fill(path, upper), in_memory
                )
            except OSError as error:
                if error.errno == errno.EINVAL:
                    break
            else:
                return True
        return False

    def _fill(self, folder: str, upper: str) -> None:
        os.mkdir(upper)
        for path in self._foreign.children(folder):
            copy = os.path.join(upper, os.path.basename(path))
            with contextlib.suppress(OSError):
                if path in self._table.mounts:
                    continue
                if os.path.isdir(path):
                    self._fill(path, copy)
                else:
                    self._copier.copy_file(path, copy)
        copy_attributes(folder, upper)

    def _rebuild(self, folder: str, entries: list[str]) -> None:
        """Show each entry by itself: a user may not overlay a folder that has mounts below it."""
        os.mkdir(own := self._store.new_path())
        kernel.mount(own, self._target(folder), kernel.BIND)
        # A folder may let the user through without letting them list it.
        known = (*self._table.tree.children(folder), *self._named.children(folder))
        for path in sorted({*entries, *known}):
            with contextlib.suppress(OSError):
                self._add_entry(path)
        copy_attributes(folder, own)

    def _add_entry(self, path: str) -> None:
        mode, target = os.lstat(path).st_mode, self._target(path)
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(path), target)
        elif stat.S_ISDIR(mode):
            os.mkdir(target, 0)
            if os.access(path, os.X_OK):
                self._show(path)
        elif stat.S_ISREG(mode) and not self._copier.copy_file(path, target):
            os.mknod(target)
            kernel.bind_read_only(path, target)

    def _show_kernel(self) -> None:
        """A process may change its own entries in /proc, but not the machine's settings."""
        for path in filter(os.path.ismount, ("/proc", "/sys")):
            kernel.mount(path, self._target(path), kernel.BIND | kernel.RECURSIVE)
        for target in filter(os.path.exists, map(self._target, _KERNEL_SETTINGS)):
            kernel.mount(target, target, kernel.BIND | kernel.RECURSIVE)
            kernel.make_read_only(target, forbids_programs=True)
        for path in self._table.mounts:
            if path.startswith("/proc/") or is_within(path, "/sys"):
                try:
                    kernel.make_read_only(self._target(path), forbids_programs=True)
                except OSError as error:  # these are hidden, or closed to the user
                    if error.errno not in (errno.ENOENT, errno.EINVAL, errno.EACCES):
                        raise

    def _show_devices(self) -> None:
        """Leave out GPUs, disks and all else that is real."""
        dev = self._target("/dev")
        kernel.mount("tmpfs", dev, kernel.NO_SETUID, "tmpfs", "mode=755")
        for path in filter(os.path.exists, (f"/dev/{name}" for name in _DEVICES)):
            os.mknod(self._target(path))
            kernel.mount(path, self._target(path), kernel.BIND)
        for name, destination in _DEVICE_LINKS.items():
            os.symlink(destination, f"{dev}/{name}")
        for name in ("pts", "shm"):
            os.mkdir(f"{dev}/{name}")
        with contextlib.suppress(OSError):
            kernel.mount("devpts", f"{dev}/pts", 0, "devpts", "newinstance,ptmxmode=666")
        self._show("/dev/shm")


def _entries(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    return []
