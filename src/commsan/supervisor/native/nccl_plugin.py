"""Builds NCCL's plugin and tries it. A rank looks for it only once, so the launch waits."""

import json
import sys
import tempfile
import threading
from pathlib import Path

from commsan.recorder.native import cache, toolchain
from commsan.recorder.native.target import Unavailable
from commsan.recorder.nccl import library, setup
from commsan.recorder.nccl.library import PluginTarget
from commsan.recorder.nccl.setup import Mode, PluginSetup
from commsan.supervisor.native.building import obtain_with
from commsan.supervisor.native.children import Children

_LAUNCH_WAIT_S, _ENDING_S = 15.0, 1.0
_TRIAL = "the NCCL plugin's trial"
_TRIAL_S = 60.0
# The job's own folder stays off the path, as its files may be named like Python's.
_LOAD = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import ctypes; ctypes.CDLL(sys.argv[1]).ncclProfiler_v4"
)


def prepare_plugin(mode: Mode, wait_s: float = _LAUNCH_WAIT_S) -> PluginSetup:
    """Return in time even if the compiler or the cache's disk does not answer."""
    stop = threading.Event()
    results: list[PluginSetup] = []
    thread = threading.Thread(
        target=lambda: results.append(setup.prepare(mode, lambda: build_plugin(stop))), daemon=True
    )
    thread.start()
    try:
        thread.join(wait_s)
        late = PluginSetup(mode, build_problem=f"it was not ready within {wait_s:.0f} s")
        return results[0] if results else late
    finally:
        stop.set()
        thread.join(_ENDING_S)


def main(mode: str) -> None:
    """Build for `attach` or the pytest plugin, in a child of theirs."""
    print(json.dumps(prepare_plugin(json.loads(mode))))


def build_plugin(stop: threading.Event, retries: bool = False) -> str:
    """Return the library's path in the cache. Raises `Unavailable` or `OSError`."""
    target = library.of_this_machine()
    if found := cache.find_library(target.caches, target):
        return str(found[0])
    command = _command(target)  # without a compiler, leave no folder behind
    # The trial needs a folder that code can be loaded from, which TMPDIR need not be.
    place = cache.make_folder(Path(target.caches[-1]))
    with tempfile.TemporaryDirectory(prefix=".build-", dir=place) as folder:
        children = Children(Path(folder), stop, is_urgent=True)
        built = obtain_with(target, lambda _: command, _try_out, children, retries)
    if built.path is None:
        raise Unavailable(f"it was built, but cannot be kept: {built.problem}")
    return str(built.path)


def _command(target: PluginTarget) -> list[str]:
    compiler = toolchain.c_compiler(target.environment)
    return [*compiler, *library.FLAGS, str(library.SOURCE), *library.LINKING]


def _try_out(target: PluginTarget, content: bytes, children: Children) -> None:
    path = cache.store_library(str(children.folder), target, content)
    command = [sys.executable, "-S", "-c", _LOAD, str(path)]
    done = children.run(_TRIAL, command, target.environment, _TRIAL_S)
    if done.status:
        raise Unavailable(f"{_TRIAL} failed: {done.last_words}")
