"""Reads the Python files that a job's stacks name. They are parsed, and never run."""

import ast
import os
import stat
import warnings
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import decode_source

from commsan.model.frames import USER, owner
from commsan.model.python_source import PythonFile

_LIMIT_BYTES = 1 << 20
_FOLDERS_COMPARED = 6


def read_python(file: str) -> PythonFile | None:
    """`file` comes from the evidence, so it may name a pipe, a device or anything else."""
    try:
        if not file.endswith(".py") or not os.path.realpath(file).endswith(".py"):
            return None
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    is_fit = stat.S_ISREG(status.st_mode) and 0 < status.st_size <= _LIMIT_BYTES
    return _read(os.path.abspath(file), status.st_mtime_ns, status.st_size) if is_fit else None


def read_copy(file: str, folders: Sequence[str]) -> PythonFile | None:
    """Find a file of the job that is not on this machine, in folders that hold its evidence."""
    if owner(file) != USER or os.path.lexists(file):
        return None
    parts = [part for part in file.split("/") if part not in ("", ".", "..")][-_FOLDERS_COMPARED:]
    ends = ["/".join(parts[start:]) for start in range(len(parts))]
    copies = (read_python(os.path.join(folder, end)) for end in ends for folder in folders)
    return next(filter(None, copies), None)


@lru_cache(maxsize=32)
def _read(file: str, modified_ns: int, size: int) -> PythonFile | None:
    try:
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            text = decode_source(stream.read(size) or b"")
    except (OSError, SyntaxError, ValueError, LookupError):
        return None
    tree = parse_python(text)
    return PythonFile(text.split("\n"), tree, modified_ns) if tree else None


def parse_python(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text) if text else None
    # The job's Python may be newer than ours, and 3.11's parser can fail beside another thread's.
    except (SyntaxError, ValueError, RecursionError, MemoryError, SystemError):
        return None
