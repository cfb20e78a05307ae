"""Guesses where the job will write, since a whole disk cannot be searched at every start.

In a user namespace, an overlay cannot copy up what belongs to another user or group, such as a
project's folder, or anything below it. What is found here is put in the upper layer beforehand.
"""

import contextlib
import functools
import itertools
import os
import re
import stat
from collections import deque
from collections.abc import Iterator, Sequence

from commsan.supervisor.sandbox.mount_table import MountTable, is_within, lineage

_FOLDERS, _FOLDERS_OF_PROJECTS, _ENTRIES_A_FOLDER, _FILES = 300, 1500, 200, 1000
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev", "/usr", "/etc", "/run", "/boot", "/snap", "/var")


def named_by(words: Sequence[str]) -> list[str]:
    """Return the longest part that exists of each path in them. This also makes autofs mount it."""
    pieces = {piece for word in words for piece in (word, *re.split(r"[\s=:,;'\"]", word))}
    pieces |= {word.partition("=")[2] for word in words}
    found = set()
    for piece in pieces:
        with contextlib.suppress(OSError, ValueError):
            path = os.path.realpath(os.path.expanduser(piece))
            found.add(next(filter(os.path.exists, lineage(path)), "/"))
            os.path.isdir(f"{path}/.")  # a plain stat does not mount its last part
    return sorted(found - {"/"})


def of_other_owners(near: Sequence[str], further: Sequence[str], table: MountTable) -> set[str]:
    """Search the working directory and the command's paths, then the variables', then all disks."""
    unmapped = _overflow_id("uid"), _overflow_id("gid")

    @functools.cache
    def is_foreign(path: str) -> bool:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            return status.st_uid == unmapped[0] or status.st_gid == unmapped[1]
        return False

    further = [path for path in further if os.access(path, os.W_OK)]
    # All that is in a project's folder has its group. A folder such as /tmp is sticky.
    projects = [
        path
        for path in (*near, *further)
        if is_foreign(path) and os.access(path, os.W_OK) and not _is_sticky(path)
    ]
    disks = [path for path in table.mounts if not _is_of_the_system(path)]
    found = itertools.chain(
        _search(near, table, _FOLDERS, _FILES),
        _search(projects, table, _FOLDERS_OF_PROJECTS, _FILES),
        _search(further, table, _FOLDERS),
        _search(disks, table, _FOLDERS),
    )
    writable = (path for path in found if os.access(path, os.W_OK))
    return {each for path in writable for each in filter(is_foreign, lineage(path))}


def _search(
    starts: Sequence[str], table: MountTable, folders: int, files: int = 0
) -> Iterator[str]:
    """List so many of the nearest folders. Yield the folders in them, and so many files."""
    yield from starts
    queue, seen = deque(starts), set(starts)
    user = os.environ.get("USER", "")
    for _ in range(folders):
        if not queue:
            return
        folder = queue.popleft()
        if table.mounts.get(folder) == "autofs":  # looking into its entries would mount them all
            continue
        # Among a cluster's many users, this one's own folder comes first.
        own = os.path.join(folder, user)
        if user and own not in seen and os.path.isdir(own) and not os.path.islink(own):
            seen.add(own)
            queue.appendleft(own)
            yield own
        for entry in _first_entries(folder):
            if entry.path in seen or entry.name == ".git" or entry.path in _OF_THE_SYSTEM:
                continue
            if entry.is_dir(follow_symlinks=False):
                seen.add(entry.path)
                queue.append(entry.path)
                yield entry.path
            elif files > 0 and entry.is_symlink():  # such as `checkpoints`, which leads to /scratch
                if os.path.isdir(path := os.path.realpath(entry.path)) and path not in seen:
                    seen.add(path)
                    queue.append(path)
                    yield path
            elif files > 0:
                files -= 1
                yield entry.path


def _first_entries(folder: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice(entries, _ENTRIES_A_FOLDER))
    return []


def _is_sticky(path: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.stat(path).st_mode & stat.S_ISVTX)
    return False


def _is_of_the_system(path: str) -> bool:
    return any(is_within(path, folder) for folder in _OF_THE_SYSTEM)


def _overflow_id(kind: str) -> int:
    """Return the id that stands for all that have none in this user namespace."""
    with contextlib.suppress(OSError), open(f"/proc/sys/kernel/overflow{kind}") as file:
        return int(file.read())
    return 65534
