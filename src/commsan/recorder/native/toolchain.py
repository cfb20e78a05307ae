"""Finds the compiler and the headers. It is cheap, so a rank knows at once if any are missing."""

from __future__ import annotations

import contextlib
import os
import shutil

from .target import SOURCE, Target, Unavailable, split_variable

_COMPILERS = {"C": ("CC", ("cc", "gcc", "clang")), "C++": ("CXX", ("c++", "g++", "clang++"))}


def compile_command(target: Target) -> list[str]:
    """Return the command that builds the library, but for its output file."""
    compiler = _compiler("C++", target.environment)
    if not os.path.isfile(os.path.join(target.python_headers[0], "Python.h")):
        raise Unavailable(f"no Python.h in {target.python_headers[0]}; install Python's headers")
    if not os.path.isfile(os.path.join(target.torch_headers, "torch", "library.h")):
        raise Unavailable(f"torch's headers are not in {target.torch_headers}")
    folders = dict.fromkeys([*target.python_headers, target.torch_headers])
    headers = [f"-I{folder}" for folder in folders]
    return [*compiler, *target.flags, *headers, str(SOURCE), *target.libraries]


def c_compiler(environment: dict[str, str]) -> list[str]:
    """Return the start of a command that compiles C, which a compiler of C++ does too."""
    try:
        return _compiler("C", environment)
    except Unavailable:
        with contextlib.suppress(Unavailable):
            return [*_compiler("C++", environment), "-x", "c"]
        raise


def _compiler(language: str, environment: dict[str, str]) -> list[str]:
    variable, usual = _COMPILERS[language]
    chosen = split_variable(variable, environment.get(variable, ""))
    for name in chosen[:1] or usual:
        if program := shutil.which(name, path=environment.get("PATH", os.defpath)):
            return [os.path.abspath(program), *chosen[1:]]
    where = f"{variable} names {chosen[0]}, which is not found" if chosen else "none is on PATH"
    raise Unavailable(f"no {language} compiler: {where}")
