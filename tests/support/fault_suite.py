"""The fault suite: programs with a known cause, culprit and line, and correct ones."""

import json
import os
import sys
from pathlib import Path

from jobs import free_port, marked_lines

FOLDER = Path(__file__).parents[1] / "run" / "faults"
CASES = json.loads((FOLDER / "programs" / "cases.json").read_text())["cases"]
PYTHON = os.environ.get("FAULT_SUITE_PYTHON", sys.executable)  # to try another torch
GENERATIONS = ("nccl", "nccl2")


def on_stand_in(name, generation):
    """Return a case with NCCL's answer, run as a user would run it, on the stand-in for NCCL.

    A case's "on_nccl" holds what differs from Gloo, and "on_nccl2" replaces that for nccl2.
    """
    case = CASES[name]
    changes = case.get(f"on_{generation}", case.get("on_nccl", {}))
    if "cause" in changes:
        answer = ("also_ok", "ranks", "partners", "warns")
        case = {key: value for key, value in case.items() if key not in answer}
    case = {**case, **changes}
    flags = ["--on-hang", "stop", *case.get("flags", ())]
    if case["cause"] != "healthy" and "--stall-limit" not in flags:
        flags += ["--stall-limit", "5"]
    env = {"NCCL_STAND_IN": generation, "NCCL_STAND_IN_LAG_S": "1", **case.get("env", {})}
    return {**case, "flags": flags, "env": env}


def launch(ranks, program, *arguments):
    script = FOLDER / "programs" / program
    command = [PYTHON, FOLDER / "launch.py", ranks, free_port(), script, *arguments]
    return list(map(str, command))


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
