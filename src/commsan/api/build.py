"""Build the native recorder and NCCL's plugin ahead of any job."""

import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from commsan.api.paths import StrPath
from commsan.knowledge.masking import without_secrets
from commsan.model.errors import InputError
from commsan.model.report import RecorderKind, Report, Stage
from commsan.recorder.native.target import Target, Unavailable
from commsan.recorder.options import Options
from commsan.supervisor.native.building import obtain
from commsan.supervisor.native.children import Children
from commsan.supervisor.native.nccl_plugin import build_plugin

_ASKING_S = 300.0
_DESCRIBE = """
import sys
sys.path[:] = filter(None, sys.path)
import torch
if "_commsan.recorder.worlds" not in sys.modules:
    sys.exit("torch " + torch.__version__ + " is too old, or lacks torch.distributed")
from _commsan.recorder.native import cache, target
try:
    print("\\n" + target.of_this_process(cache.folders()).encode())
except target.Unavailable as error:
    sys.exit(str(error))
"""


def build(*, python: StrPath | None = None) -> Report:
    """Build the native recorder for a Python and its torch, and NCCL's plugin, into the cache.

    `python` defaults to this one if it has torch, and otherwise to `python3` on PATH. Where the
    report's `recorder` is "native", the `detail` of its first stage is the library's path.
    Otherwise `recorder_reason` says why there is none. The second stage has the plugin's path, or
    why it failed. Raises `InputError` if `python` is not a program.
    """
    name = python or (sys.executable if importlib.util.find_spec("torch") else "python3")
    program = shutil.which(name)
    if program is None:
        raise InputError(f"{os.fspath(name)}: no such program; give the job's Python")
    try:
        with tempfile.TemporaryDirectory(prefix="commsan-build-") as folder:
            children = Children(Path(folder), threading.Event(), is_urgent=True)
            built = obtain(_target_of(os.path.abspath(program), children), children, retries=True)
        reason = "" if built.path else f"it was built, but cannot be kept: {built.problem}"
    except (Unavailable, OSError) as error:
        reason = str(error)
    stage = Stage(
        name="native recorder",
        status="failed" if reason else "passed",
        detail=reason or str(built.path),
    )
    recorder: RecorderKind = "python" if reason else "native"
    stages = (stage, _plugin_stage())
    return without_secrets(
        Report(command="build", recorder=recorder, recorder_reason=reason, stages=stages)
    )


def _plugin_stage() -> Stage:
    try:
        path = build_plugin(threading.Event(), retries=True)
    except (Unavailable, OSError) as error:
        return Stage(name="NCCL plugin", status="failed", detail=str(error))
    return Stage(name="NCCL plugin", status="passed", detail=path)


def _target_of(python: str, children: Children) -> Target:
    environ = dict(os.environ)
    environ.pop("LOCAL_RANK", None)  # or it would start a recording
    Options(str(children.folder)).export(environ)
    what = f"importing torch in {python}"
    done = children.run(what, [python, "-c", _DESCRIBE], environ, _ASKING_S)
    described = [line for line in done.stdout.splitlines() if line.startswith('{"key"')]
    if done.status or not described:
        raise Unavailable(f"{python}: {done.last_words}")
    return Target.decode(described[-1])
