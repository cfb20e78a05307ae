"""Finds the compiler and the headers. It is cheap, so a rank knows at once if any are missing."""

from __future__ import annotations

import os
import shutil

from .target import SOURCE, Target, Unavailable, split_variable

_COMPILERS = ("c++", "g++", "clang++")


def compile_command(target: Target) -> list[str]:
    """Return the command that builds the library, but for its output file."""
    compiler = _compiler(target.environment)
    if not os.path.isfile(os.path.join(target.python_headers[0], "Python.h")):
        raise Unavailable(f"no Python.h in {target.python_headers[0]}; install Python's headers")
    if not os.path.isfile(os.path.join(target.torch_headers, "torch", "library.h")):
        raise Unavailable(f"torch's headers are not in {target.torch_headers}")
    folders = dict.fromkeys([*target.python_headers, target.torch_headers])
    headers = [f"-I{folder}" for folder in folders]
    return [*compiler, *target.flags, *headers, str(SOURCE), *target.libraries]


def _compiler(environment: dict[str, str]) -> list[str]:
    chosen = split_variable("CXX", environment.get("CXX", ""))
    for name in chosen[:1] or _COMPILERS:
        if program := shutil.which(name, path=environment.get("PATH", os.defpath)):
            return [os.path.abspath(program), *chosen[1:]]
    where = f"CXX names {chosen[0]}, which is not found" if chosen else "none is on PATH"
    raise Unavailable(f"no C++ compiler: {where}")
