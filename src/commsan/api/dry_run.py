"""Run all the ranks of an unmodified GPU job on this machine, without a GPU."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from commsan.api.paths import StrPath
from commsan.model.report import Report
from commsan.recorder.flight_recorder import FlightRecorderConfig
from commsan.recorder.options import DEFAULT_OUT, Options, choose_recorder
from commsan.simulation import options as simulation
from commsan.simulation.launch.command_line import launching
from commsan.supervisor.native.memory import spare_bytes
from commsan.supervisor.options import RunOptions
from commsan.supervisor.sandbox.box import sandbox
from commsan.supervisor.sandbox.gaps import isolation_gaps
from commsan.supervisor.session import supervise


def dry_run(
    command: Sequence[StrPath],
    *,
    out: StrPath = DEFAULT_OUT,
    ranks: int | None = None,
    gpus_per_node: int | None = None,
    real_limit: int = simulation.REAL_BYTES >> 10,
    allow_side_effects: bool = False,
) -> Report:
    """Run `command`, a list of words, with its GPUs and NCCL simulated."""

    def prepare(words: Sequence[str], environ: dict[str, str], spool: Path) -> Sequence[str]:
        simulation.Options(gpus_per_node, real_limit << 10).export(environ)
        return box.wrap(launching(words, ranks, spare_bytes(), environ), passed_through=[spool])

    options = RunOptions(
        out=Path(out).absolute(), on_hang="stop", recorder=choose_recorder(None), prepare=prepare
    )
    words = [os.fspath(word) for word in command]
    with sandbox(options.out, allow_side_effects, words) as box:
        options = replace(options, gaps=isolation_gaps(box.missing))
        return supervise(
            words, options, Options("", recorder=options.recorder), FlightRecorderConfig()
        )
