"""What the library must be built for, as only a process of the job can tell.

A library that was built for another torch loads, and then aborts the job. So its key covers all
that it was compiled and linked against.
"""

from __future__ import annotations

import hashlib
import importlib.machinery
import json
import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from .build_id import build_id

MODULE = "_commsan_native"
SOURCE = Path(__file__).parent / "cpp" / "module.cpp"
FLAGS_VARIABLE = "COMMSAN_CXXFLAGS"

_FLAGS = ("-std=c++20", "-O2", "-fvisibility=hidden", "-shared", "-fPIC")
_SOURCES = (".c", ".cpp", ".h")
_LIBRARIES = ("torch_python", "torch_cpu", "c10")
# What a compiler or a Python needs to start. Other variables may be secrets, or make it a rank.
_NEEDED = re.compile(
    r"PATH|HOME|CC|CXX|LD_LIBRARY_PATH|LD_PRELOAD|LIBRARY_PATH|CPATH|C(PLUS)?_INCLUDE_PATH"
    rf"|COMPILER_PATH|GCC_EXEC_PREFIX|CONDA_BUILD_SYSROOT|PYTHONHOME|[A-Z]+SAN_OPTIONS|{FLAGS_VARIABLE}"
)


class Unavailable(Exception):
    """A library cannot be had. The message is the report's reason."""


class Buildable(Protocol):
    """What the cache and the builder need to know of any library."""

    @property
    def key(self) -> str: ...
    @property
    def environment(self) -> dict[str, str]: ...
    @property
    def caches(self) -> list[str]: ...
    @property
    def title(self) -> str: ...
    @property
    def library_name(self) -> str: ...


class Target(NamedTuple):
    """One Python with one torch, and what it takes to build for them in another process."""

    key: str
    python: str
    path: list[str]  # where it finds its modules
    environment: dict[str, str]
    flags: list[str]
    python_headers: list[str]
    torch_headers: str
    libraries: list[str]
    caches: list[str]

    @property
    def title(self) -> str:
        return "the native recorder"

    @property
    def library_name(self) -> str:
        return f"recorder-{self.key}.so"

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def decode(cls, text: str) -> Target:
        return cls(**json.loads(text))


def of_this_process(caches: list[str]) -> Target:
    import torch

    if sys.platform != "linux" or sys.implementation.name != "cpython":
        raise Unavailable("the native recorder needs CPython on Linux")
    if "t" in sys.abiflags:
        raise Unavailable("the native recorder does not support free-threaded Python")
    libraries = _loaded_libraries()
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch._C._GLIBCXX_USE_CXX11_ABI:d}"
    flags = [*_FLAGS, abi, *split_variable(FLAGS_VARIABLE, os.environ.get(FLAGS_VARIABLE, ""))]
    key = key_of(
        SOURCE.parent,
        flags,
        [build_id(library) for library in libraries],
        torch.__version__,
        sys.version,
        importlib.machinery.EXTENSION_SUFFIXES[0],
    )
    return Target(
        key=key,
        python=sys.executable,
        path=[os.path.abspath(entry) for entry in sys.path if entry],
        environment=build_environment(),
        flags=flags,
        python_headers=[sysconfig.get_path("include"), sysconfig.get_path("platinclude")],
        torch_headers=os.path.join(os.path.dirname(torch.__file__), "include"),
        libraries=libraries,
        caches=caches,
    )


def key_of(source_folder: Path, flags: Sequence[str], *built_for: object) -> str:
    sources = (path for path in sorted(source_folder.iterdir()) if path.suffix in _SOURCES)
    parts = (
        *built_for,
        os.uname().machine,
        os.confstr("CS_GNU_LIBC_VERSION"),  # images that share a home differ in it
        flags,
        [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources],
    )
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def build_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name)}


def split_variable(name: str, value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise Unavailable(f"{name} cannot be split into words: {error}") from None


def _loaded_libraries() -> list[str]:
    """Ask the process, since conda and LD_LIBRARY_PATH put them outside torch's folder."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    paths = []
    for name in _LIBRARIES:
        found = re.search(rf"/lib{name}\.so[.\d]*\n", maps)
        if not found:
            raise Unavailable(f"torch's lib{name}.so is not loaded, or has been replaced since")
        line = maps[maps.rfind("\n", 0, found.start()) + 1 : found.end() - 1]
        paths.append(line[line.index("/") :])
    return paths
