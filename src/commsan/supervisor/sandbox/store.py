"""The folder that takes all that the job writes, and is removed at the end."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence

from commsan.supervisor.sandbox import kernel
from commsan.supervisor.sandbox.mount_table import MountTable

# The best first. `redirect_dir` lets old folders be renamed, and needs real root. Without
# `volatile`, unmounting waits for the whole disk to be synced.
_OPTIONS = [
    f",index=off{attributes}{syncing}"
    for attributes in (",redirect_dir=on", ",userxattr", "")
    for syncing in (",volatile", "")
]
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "rootfs")


class Store:
    """Holds the overlays' upper layers, and the point at which the job's root is put together."""

    def __init__(self, parent: str) -> None:
        self.folder = tempfile.mkdtemp(prefix=".commsan-discarded-", dir=parent)
        self.root = f"{self.folder}/root"
        self.is_on_disk = False
        self._numbers = itertools.count()
        self._options = ""

    def prepare(self, on_disk: bool) -> None:
        """Raise `OSError` unless overlays work with their upper layers here."""
        # Relative paths keep commas and colons out of an overlay's options.
        os.chdir(self.folder)
        for name in ("root", "disk", "memory"):
            os.mkdir(name)
        kernel.mount("tmpfs", "memory", kernel.NO_SETUID | kernel.NO_DEVICES, "tmpfs")
        self.is_on_disk = on_disk
        # Before Linux 6.6, tmpfs lacks the attributes with which a user replaces an old folder.
        trials = itertools.product([True] if on_disk else [True, False], _OPTIONS)
        for is_strict, self._options in trials:
            try:
                return self._try_overlay(is_strict)
            except OSError as error:
                failure = error
        raise failure

    def new_path(self, in_memory: bool = False) -> str:
        return f"{'disk' if self.is_on_disk and not in_memory else 'memory'}/{next(self._numbers)}"

    def overlay(
        self, lower: str, target: str, fill: Callable[[str], None], in_memory: bool = False
    ) -> None:
        """`fill` makes the upper layer, at the path that it is given."""
        upper, work = self.new_path(in_memory), self.new_path(in_memory)
        descriptor = os.open(lower, os.O_PATH | os.O_DIRECTORY)
        try:
            fill(upper)
            os.mkdir(work)
            # These three bits are the same for statvfs and for mount.
            flags = os.statvfs(descriptor).f_flag & (os.ST_RDONLY | os.ST_NOEXEC | os.ST_NOSUID)
            layers = f"lowerdir=/proc/self/fd/{descriptor},upperdir={upper},workdir={work}"
            options = layers + self._options
            kernel.mount("overlay", target, flags | kernel.NO_DEVICES, "overlay", options)
        finally:
            os.close(descriptor)

    def discard(self) -> None:
        os.chdir("/")
        with contextlib.suppress(OSError):
            while True:
                kernel.unmount(self.root)
        with contextlib.suppress(OSError):
            kernel.unmount(f"{self.folder}/memory")
        remove_store(self.folder)

    def _try_overlay(self, is_strict: bool) -> None:
        lower = self.new_path()
        os.makedirs(f"{lower}/old")
        self.overlay(lower, self.root, os.mkdir)
        try:
            os.rmdir(f"{self.root}/old")
            os.mkdir(f"{self.root}/{'old' if is_strict else 'new'}")
        finally:
            kernel.unmount(self.root)


@contextlib.contextmanager
def open_store(parents: Sequence[str], table: MountTable) -> Iterator[Store]:
    """Use the first of `parents` that is on a disk fit for it, as NFS is not, or else memory."""
    on_disk = [(each, True) for each in parents if table.kind_at(each) not in _IN_MEMORY]
    failure = OSError(0, "no folder is writable")
    for parent, is_on_disk in [*on_disk, *((each, False) for each in parents)]:
        with contextlib.ExitStack() as cleanup:
            try:
                store = Store(parent)
            except OSError:
                continue
            cleanup.callback(store.discard)
            try:
                store.prepare(is_on_disk)
            except OSError as error:
                failure = error
                continue
            yield store
            return
    raise failure


def remove_store(folder: str) -> None:
    """It never descends into `root`, where real files show if they are still mounted."""
    for parent, names, _ in os.walk(f"{folder}/disk"):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(f"{folder}/disk", ignore_errors=True)
    for empty in (f"{folder}/root", f"{folder}/memory", folder):
        with contextlib.suppress(OSError):
            os.rmdir(empty)
