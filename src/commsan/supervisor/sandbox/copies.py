"""Makes our own copies of folders and files that an overlay cannot copy for us."""

import contextlib
import os
import shutil
import stat

from commsan.supervisor.sandbox.mount_table import is_within

_FILE_BYTES, _TOTAL_BYTES = 4 << 20, 64 << 20
_RIGHTS = {os.R_OK: stat.S_IRUSR, os.W_OK: stat.S_IWUSR, os.X_OK: stat.S_IXUSR}


class Copier:
    """Files are copied before anyone writes to them, so only small ones are, up to a total."""

    def __init__(self) -> None:
        self._bytes_left = _TOTAL_BYTES

    def copy_file(self, path: str, copy: str) -> bool:
        """Return whether it did. A file that the user cannot write needs no copy."""
        # Root may write to all of /usr, where containers get the driver's libraries mounted.
        if is_within(path, "/usr") or not os.access(path, os.R_OK | os.W_OK):
            return False
        status = os.lstat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > min(_FILE_BYTES, self._bytes_left):
            return False
        self._bytes_left -= status.st_size
        try:
            shutil.copyfile(path, copy)
            copy_attributes(path, copy)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(copy)
            return False
        return True


def copy_attributes(path: str, copy: str) -> None:
    """Where the owner cannot be kept, the copy is the user's, with the rights that they had."""
    status = os.stat(path)
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(copy, status.st_uid, status.st_gid)
    except OSError:
        rights = sum(bit for right, bit in _RIGHTS.items() if os.access(path, right))
        mode = mode & ~stat.S_IRWXU | rights
    os.chmod(copy, mode)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
