"""What is mounted where, and which sockets listen there."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator


class PathTree:
    """Some absolute paths, and the folders that lead to them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._children: dict[str, set[str]] = defaultdict(set)
        for path in paths:
            for each in lineage(path):
                if each in self._children[os.path.dirname(each)]:
                    break
                self._children[os.path.dirname(each)].add(each)

    def children(self, folder: str) -> list[str]:
        return sorted(self._children.get(folder, ()))


class MountTable:
    def __init__(self, text: bytes) -> None:
        """`text` is in the form of /proc/self/mountinfo."""
        self.mounts: dict[str, str] = {}  # the kind of file system at each mount point
        for line in text.split(b"\n")[:-1]:
            fields = line.split(b" ")
            point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
            self.mounts[os.fsdecode(point)] = os.fsdecode(fields[fields.index(b"-", 6) + 1])
        self.tree = PathTree(self.mounts)

    @classmethod
    def read(cls) -> "MountTable":
        with open("/proc/self/mountinfo", "rb") as file:
            return cls(file.read())

    def kind_at(self, path: str) -> str:
        return next(filter(None, map(self.mounts.get, (*lineage(path), "/"))), "")

    def next_below(self, folder: str) -> Iterator[str]:
        """Yield the mount points below it that have no other on the way to them."""
        for child in self.tree.children(folder):
            yield from [child] if child in self.mounts else self.next_below(child)


def lineage(path: str) -> Iterator[str]:
    """Yield it and each folder above it, without the root."""
    while (parent := os.path.dirname(path)) != path:
        yield path
        path = parent


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def bound_sockets() -> list[str]:
    """Return the paths of the Unix sockets in this network namespace."""
    with open("/proc/self/net/unix", "rb") as file:
        paths = re.findall(rb"^(?:\S+ +){7}(/.*)$", file.read(), re.MULTILINE)
    return [os.path.realpath(os.fsdecode(path)) for path in set(paths)]
