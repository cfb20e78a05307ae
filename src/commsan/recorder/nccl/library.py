"""What the plugin's library is built for, and where it is kept.

It has the name that NCCL tries by default, in a folder of its own. That folder is in the cache and
not in the spool, since a daemon may search it long after the run, when anyone could have remade it.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from ...knowledge.variables import OUR_PLUGINS_FOLDER
from ..native import cache
from ..native.target import Unavailable, build_environment, key_of

FILE = "libnccl-profiler.so"
SOURCE = Path(__file__).parent / "c" / "plugin.c"
FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
LINKING = ("-ldl", f"-Wl,-soname,{FILE}")

_SPECIAL_IN_A_SEARCH_PATH = re.compile(r"[:;$]")


class PluginTarget(NamedTuple):
    """This machine, as the plugin depends on neither Python nor torch."""

    key: str
    environment: dict[str, str]
    caches: list[str]

    @property
    def title(self) -> str:
        return "the NCCL plugin"

    @property
    def library_name(self) -> str:
        return f"nccl-plugin-{self.key}/{FILE}"


def of_this_machine() -> PluginTarget:
    if sys.platform != "linux" or "CS_GNU_LIBC_VERSION" not in os.confstr_names:
        raise Unavailable("the NCCL plugin needs Linux with glibc")
    key = key_of(SOURCE.parent, FLAGS, LINKING)
    return PluginTarget(key, build_environment(), _places())


def is_our_folder(path: str) -> bool:
    """Any release's counts, since one `run` may be inside another."""
    return bool(OUR_PLUGINS_FOLDER.fullmatch(os.path.basename(path)))


def is_ours(path: str) -> bool:
    return is_our_folder(os.path.dirname(path))


def _places() -> list[str]:
    """Return the caches that a job can load code from, up to the first that can be written."""
    places, problems = [], []
    candidates = map(os.path.realpath, [*cache.folders(), *cache.temporary_folders()])
    for place in dict.fromkeys(candidates):
        if _SPECIAL_IN_A_SEARCH_PATH.search(place):
            problems.append(f"{place} cannot be named in LD_LIBRARY_PATH")
        elif problem := cache.objection_to_loading_from(Path(place)):
            problems.append(problem)
        else:
            places.append(place)
            if cache.may_write(Path(place)):
                break
    if not places:
        raise Unavailable("; ".join([*problems, f"set {cache.VARIABLE}"]))
    return places
