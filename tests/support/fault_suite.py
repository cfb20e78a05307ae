"""The fault suite: programs with a known cause, culprit and line, and correct ones."""

import json
import os
import sys
from pathlib import Path

import pytest
from jobs import NCCL_ON_LOOPBACK, marked_lines
from ports import free_port

FOLDER = Path(__file__).parents[1] / "run" / "faults"
CASES = json.loads((FOLDER / "programs" / "cases.json").read_text())["cases"]
PYTHON = os.environ.get("FAULT_SUITE_PYTHON", sys.executable)  # to try another torch
GENERATIONS = ("nccl", "nccl2")
ON_GPU = {**NCCL_ON_LOOPBACK, "SHARED_GPU": "1"}
# For `at_once`: the first world to pass the limit stops all, and the rest must be stalled by then.
UNTIL_ALL_STALL = ("--on-hang", "report", "--stall-after", "1", "--stall-limit", "8")
GPU_STALL_LIMIT_S = 15  # ranks that share a GPU take seconds to connect
GPU_LIMIT = ("--stall-limit", str(GPU_STALL_LIMIT_S))


def on_stand_in(name, generation):
    """Return a case with NCCL's answer, run as a user would run it, on the stand-in for NCCL.

    A case's "on_nccl" holds what differs from Gloo, and "on_nccl2" replaces that for nccl2.
    """
    env = {"NCCL_STAND_IN": generation, "NCCL_STAND_IN_LAG_S": "1"}
    return _on_nccl(CASES[name], f"on_{generation}", env, stall_limit_s=5)


def on_gpu(name):
    """The same on real NCCL, where "on_gpu" replaces "on_nccl"."""
    return _on_nccl(CASES[name], "on_gpu", ON_GPU, GPU_STALL_LIMIT_S)


def on_simulated_gpus(name):
    """The same in a dry run."""
    return _on_nccl(CASES[name], "on_nccl", {}, stall_limit_s=5)


def shared_on_gpu(group, value=ON_GPU):
    """Return the parameter of a fixture whose one job on real NCCL several tests look at."""
    return pytest.param(value, id="gpu", marks=[pytest.mark.gpu, pytest.mark.xdist_group(group)])


def _on_nccl(case, key, env, stall_limit_s):
    changes = case.get(key, case.get("on_nccl", {}))
    if "cause" in changes:
        answer = ("also_ok", "ranks", "partners", "warns")
        case = {key: value for key, value in case.items() if key not in answer}
    case = {**case, **changes}
    flags = ["--on-hang", "stop", *case.get("flags", ())]
    if "--stall-limit" in flags:
        at = flags.index("--stall-limit") + 1
        flags[at] = str(max(int(flags[at]), stall_limit_s))
    elif case["cause"] != "healthy":
        flags += ["--stall-limit", str(stall_limit_s)]
    return {**case, "flags": flags, "env": {**env, **case.get("env", {})}}


def launch(ranks, program, *arguments):
    script = FOLDER / "programs" / program
    command = [PYTHON, FOLDER / "launch.py", ranks, free_port(), script, *arguments]
    return list(map(str, command))


def at_once(script, sizes):
    """Return a command that runs a script's functions side by side, on `sizes[name]` ranks."""
    worlds = [f"{name}:{size}:{free_port()}" for name, size in sizes.items()]
    return [
        sys.executable,
        str(FOLDER.parent / "training" / "worlds_at_once.py"),
        str(script),
        *worlds,
    ]


def marks(case, root):
    """Return what a root cause gets right, of what the case has an answer for."""
    script = FOLDER / "programs" / case["input"]
    root = root or {"cause": None, "ranks": [], "sites": []}
    result = {"cause": root["cause"] in (case["cause"], *case.get("also_ok", ()))}
    if culprits := set(case.get("ranks", ())):
        result["rank"] = culprits <= set(root["ranks"]) <= culprits | set(case.get("partners", ()))
    if lines := marked_lines(script):
        named = (site["line"] for site in root["sites"][:4] if site["file"] == str(script))
        result["line"] = not lines.isdisjoint(named)
    return result
