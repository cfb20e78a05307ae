"""Checks a range of seeds, and exits with 1 if anything is wrong."""

import argparse
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

from generated.catalogue import BACKENDS
from generated.checking import Tally, check
from generated.programs import generate, warmed
from generated.recorders import comparable, compare
from generated.source import source_of

_SEEDS_A_ROUND = 102


def parse():
    parser = argparse.ArgumentParser(prog="python -m generated", description=__doc__)
    add = parser.add_argument
    add("first", type=int, nargs="?", help="the first seed (0)")
    add("end", type=int, nargs="?", help="the seed after the last (the next one, or else 500)")
    add("--backend", choices=BACKENDS, help="for all seeds, which otherwise take turns")
    add("--show", action="store_true", help="print the programs, and run nothing")
    add("--at-once", type=int, default=5, help="programs running at a time, for each backend (5)")
    add("--flags", type=shlex.split, default=[], help="for commsan run, as in --flags=--strict")
    add("--warm", action="store_true", help="rehearse each step, so that it is recorded natively")
    add("--recorders", action="store_true", help="compare the two recorders on warm programs")
    return parser.parse_args()


def main():
    options = parse()
    end = options.end or (500 if options.first is None else options.first + 1)
    programs = [generate(seed, options.backend) for seed in range(options.first or 0, end)]
    if options.warm or options.recorders:
        programs = list(map(comparable if options.recorders else warmed, programs))
        programs = [program for program in programs if program.steps]
    if options.show:
        print(*map(source_of, programs), sep="\n", end="")
        return 0
    folder, total, began = Path(tempfile.mkdtemp(prefix="generated-")), Tally(), time.monotonic()
    for index in range(0, len(programs), _SEEDS_A_ROUND):
        some = programs[index : index + _SEEDS_A_ROUND]
        run = compare if options.recorders else check
        tally = run(some, folder / str(some[0].seed), options.at_once, options.flags)
        total.add(tally)
        for name, text in tally.problems:
            print(f"{name}: {text}")
        print(f"done up to seed {some[-1].seed}, in {time.monotonic() - began:.0f} s", flush=True)
    print(f"warnings: {dict(total.warnings.most_common()) or 'none'}")
    if options.recorders:
        print(f"calls: {dict(total.calls)}")
    wrong = {problem.name for problem in total.problems}
    print(f"{len(wrong)} of {len(programs)} programs went wrong")
    if total.problems:
        print(f"their sources, output and recordings are in {folder}")
    else:
        shutil.rmtree(folder)
    return bool(total.problems)


sys.exit(main())
