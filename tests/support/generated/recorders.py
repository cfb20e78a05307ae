"""Runs programs under each recorder, and says where their records or their findings differ."""

import re
from collections import Counter
from dataclasses import replace

from differential.records import differences, findings_of, first_difference, recordings_of

from generated.checking import Problem, Tally, for_each_backend, judge, output_of, run_watched
from generated.programs import SHORT_PAUSES_S, warmed

_SHORT = {"seconds": SHORT_PAUSES_S[0]}


def comparable(program):
    """Return it warmed, with no long pause, and no step whose records differ from run to run."""
    steps = [
        replace(step, arguments=step.arguments | _SHORT) if step.pattern.takes_seconds else step
        for step in program.steps
        if step.pattern.can_be_brief and not step.pattern.has_varying_records
    ]
    constants = program.constants | {"CONNECT_S": 0}
    return warmed(replace(program, steps=steps, constants=constants))


def compare(programs, folder, at_once, flags=()):
    """Warm programs never rest, so one backend and one recorder run at a time."""
    return for_each_backend(_compare_together, programs, folder, at_once, flags, backends_at_once=1)


def _compare_together(programs, folder, at_once, flags):
    def run(recorder):
        return run_watched(programs, folder / recorder, at_once, [*flags, "--recorder", recorder])

    (python, _), (native, live) = run("python"), run("native")
    problems, _ = judge(
        programs, {each: output_of(each, python) for each in programs}, native, live
    )
    recordings = recordings_of(native)
    for name, text in differences(recordings_of(python), recordings).items():
        problems.append(Problem(name.partition(".py")[0], f"{name}, {text}"))
    if text := first_difference(findings_of(python), findings_of(native)):
        problems.append(Problem("", f"findings:\n{text}"))
    natively = sum(map(int, re.findall(r"native calls: (\d+)", native.stderr)))
    in_python = sum(each.calls for each in recordings.values()) - natively
    return Tally(problems, calls=Counter(native=natively, python=in_python))
