"""The fault suite under commsan, plain torchrun, DETAIL and torchfrtrace, scored by one rule.

    python benchmarks/faults.py [--jobs 2] [--only 'p2p_*']

A tool is credited with the cause if its output holds words that fit the kind of fault, and with
the line if it shows a line that the program marks. That flatters the peers: a traceback on an
innocent rank counts. The programs of faulty.py were written with commsan at hand, so they are
left out.
"""

import argparse
import fnmatch
import re
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

from fault_suite import CASES, FOLDER, marks
from jobs import execute, marked_lines, sanitize, torchrun

TIMEOUT = {"PG_TIMEOUT_S": "12"}
TIMED_OUT = re.compile(r"Timed out|wait timeout|failed to pass monitoredBarrier")
MISMATCH = r"[Mm]ismatch|doesn't match expected size|Not all ranks"
WORDS = {
    "collective.missing-rank": r"failed to pass monitoredBarrier|finished reduction|Not all ranks",
    "process.exception": r"shapes cannot be multiplied",
    "process.crash": r"SIGKILL|SIGSEGV",
    **{case["cause"]: MISMATCH for case in CASES.values() if case["cause"].endswith("mismatch")},
}
# Gloo writes no dump by itself.
DUMPING = """
import os, runpy, signal, sys, torch.distributed
def dump(*signalled):
    with open(f"dumps/rank_{os.environ['RANK']}", "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace())
    if signalled:
        os._exit(143)
os.makedirs("dumps", exist_ok=True)
signal.signal(signal.SIGTERM, dump)
try:
    runpy.run_path(sys.argv[1], run_name="__main__")
finally:
    dump()
"""


def read_output(case, text):
    script = FOLDER / "programs" / case["input"]
    shown = re.findall(rf'{re.escape(script.name)}(?:", line |:)(\d+)', text)
    causes = (case["cause"], *case.get("also_ok", ()))
    return {
        "cause": any(re.search(WORDS[cause], text) for cause in causes if cause in WORDS),
        "line": not marked_lines(script).isdisjoint(map(int, shown)),
    }


def score(case):
    script, ranks = FOLDER / "programs" / case["input"], case["nproc"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "dumping.py").write_text(DUMPING)
        ours = sanitize(torchrun(ranks, script), folder, *case.get("flags", ()), env=TIMEOUT)
        plain = execute(torchrun(ranks, "dumping.py", script), folder, TIMEOUT)
        detail = execute(
            torchrun(ranks, script), folder, TIMEOUT | {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
        )
        jobs = {"commsan": ours, "torchrun": plain, "DETAIL": detail}
        if case["cause"] == "healthy":
            return {tool: {"broken": job.status != 0} for tool, job in jobs.items()}
        tracer = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace"]
        traced = execute([*tracer, "dumps", "--prefix", "rank_"], folder)
        results = {"commsan": marks(case, ours.errors[0] if ours.errors else None)}
    for tool, job in jobs.items():
        results.setdefault(tool, read_output(case, job.stderr))
        results[tool] |= {"noticed": job.status != 0, "waited": bool(TIMED_OUT.search(job.stderr))}
    verdict = "" if traced.status else traced.stdout + traced.stderr
    results["torchfrtrace"] = read_output(case, verdict) | {"crashed": traced.status != 0}
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", default="*")
    arguments = parser.parse_args()
    cases = [
        case
        for name, case in CASES.items()
        if fnmatch.fnmatch(name, arguments.only)
        and case["input"] != "faulty.py"
        and not case["cause"].startswith("backend")
    ]
    right, asked = defaultdict(Counter), defaultdict(Counter)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for case, results in zip(cases, pool.map(score, cases), strict=True):
            print(case["input"], results, file=sys.stderr, flush=True)
            has_line = bool(marked_lines(FOLDER / "programs" / case["input"]))
            for tool, result in results.items():
                for measure, value in result.items():
                    if measure != "line" or has_line:
                        right[tool][measure] += value
                        asked[tool][measure] += 1
    for tool, measures in asked.items():
        print(f"{tool}:", ", ".join(f"{m} {right[tool][m]}/{n}" for m, n in measures.items()))


if __name__ == "__main__":
    main()
