"""The gain that commsan predicts for each kind of slowness, beside the gain measured without it.

    python benchmarks/slow.py [--only 'fsdp-*']

The jobs are torchtitan's, on Gloo. Those on two hosts need root, for network namespaces.
"""

import argparse
import fnmatch
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

from slow_titan import CASES, run_case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*")
    parser.add_argument("--keep", type=Path, help="a folder for the recordings")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in fnmatch.filter(CASES, arguments.only):
            case, folder = CASES[name], Path(arguments.keep or scratch, name)
            slow, slow_s = run_case(case, case.slow, folder / "slow")
            cured, cured_s = run_case(case, case.cured, folder / "cured")
            found = [each for each in slow.having("process.slow") if each["slowness"]]
            measured, predicted = slow_s / cured_s, found[0]["slowness"]["gain"] if found else 1
            error = predicted / measured - 1
            print(f"{name}: predicted {predicted:.2f}, measured {measured:.2f} ({error:+.0%})")
            for which, job in (("slow", slow), ("cured", cured)):
                for each in job.having("process.slow"):
                    print(f"  {which}: {each['severity']}: {each['summary']}", flush=True)


if __name__ == "__main__":
    main()
