"""Finds a profiler plugin of the user's that NCCL would load, without loading it.

NCCL takes one a process: the one that a variable names, or else the one of the default name, or
else (from 2.28) one inside its network plugin.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from .library import FILE, is_ours

VARIABLE = "NCCL_PROFILER_PLUGIN"

_SYSTEM_SETTINGS = "/etc/nccl.conf"
_LOADERS_CACHE = "/etc/ld.so.cache"
_SYSTEM_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
_PROFILER_SYMBOL = re.compile(rb"ncclProfiler_v\d+\0")


def other_plugin(environ: Mapping[str, str]) -> str:
    """Return a clause that names it, or nothing if there is none."""
    name, source = _setting(VARIABLE, environ)
    if name and not is_ours(name):
        return named_in({VARIABLE: name}, source)
    path = _unnamed_plugin(environ)
    return path and found_by_default(path)


def _unnamed_plugin(environ: Mapping[str, str]) -> str:
    """Return the library that NCCL would take a profiler from, unless the variable names one."""
    if path := _found(FILE, environ):
        return path
    for name in (_setting("NCCL_NET_PLUGIN", environ)[0] or "libnccl-net.so").split(","):
        path = _found(name, environ) or _found(f"libnccl-net-{name}.so", environ)
        if path and _has_profiler(path):
            return path
    return ""


def named_in(variables: Mapping[str, str], file: str = "") -> str:
    name = variables.get(VARIABLE)
    return f"{VARIABLE} is {name}{file and f' in {file}'}" if name and not is_ours(name) else ""


def found_by_default(path: str) -> str:
    return f"the job has its own profiler plugin in {path}"


def _setting(name: str, environ: Mapping[str, str]) -> tuple[str, str]:
    """Return its value and the file that gives it. The first to set it wins, even to nothing."""
    if name in environ:
        return environ[name], ""
    for path in _settings_files(environ):
        with contextlib.suppress(OSError):
            text = Path(path).read_text(errors="replace") if os.path.isfile(path) else ""
            if found := re.search(rf"(?m)^{name}=(.*)", text):
                return found[1], path
    return "", ""


def _settings_files(environ: Mapping[str, str]) -> Iterator[str]:
    if chosen := environ.get("NCCL_CONF_FILE"):
        yield chosen
    else:
        # Which of the two homes NCCL asks for depends on its version.
        if home := environ.get("HOME"):
            yield f"{home}/.nccl.conf"
        with contextlib.suppress(KeyError):
            yield f"{pwd.getpwuid(os.getuid()).pw_dir}/.nccl.conf"
    yield _SYSTEM_SETTINGS


def _found(name: str, environ: Mapping[str, str]) -> str:
    """Return the file that dlopen would take for this name, leaving aside our own."""
    paths = [name] if "/" in name else _candidates(name, environ)
    others = (path for path in paths if not is_ours(path))
    return next(filter(os.path.isfile, others), "")


def _candidates(name: str, environ: Mapping[str, str]) -> Iterator[str]:
    if search_path := environ.get("LD_LIBRARY_PATH"):
        yield from (os.path.join(folder or ".", name) for folder in re.split("[:;]", search_path))
    with contextlib.suppress(OSError):
        ending = os.fsencode(f"/{name}")
        strings = Path(_LOADERS_CACHE).read_bytes().split(b"\0")
        yield from (os.fsdecode(each) for each in strings if each.endswith(ending))
    for folder in _SYSTEM_FOLDERS:
        yield f"{folder}/{os.uname().machine}-linux-gnu/{name}"
        yield f"{folder}/{name}"


def _has_profiler(path: str) -> bool:
    """A library that merely holds the symbol's name counts too, as that is the safe mistake."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return bool(_PROFILER_SYMBOL.search(content))
    except (OSError, ValueError):  # NCCL could not load it either
        return False
