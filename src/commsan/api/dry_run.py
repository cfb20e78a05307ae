"""Run all the ranks of an unmodified GPU job on this machine, without a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from commsan.api.job_arguments import checked_command
from commsan.api.paths import StrPath
from commsan.model.recording import Limits
from commsan.model.report import Report
from commsan.readers.config import use_config
from commsan.recorder.flight_recorder import FlightRecorderConfig
from commsan.recorder.options import DEFAULT_OUT, Options, Recorder, choose_recorder
from commsan.simulation import options as simulation
from commsan.simulation.launch.command_line import launching
from commsan.supervisor.dry_run.watch import DryRunWatch
from commsan.supervisor.native.memory import spare_bytes
from commsan.supervisor.options import RunOptions
from commsan.supervisor.report_files import remove_reports
from commsan.supervisor.sandbox.box import sandbox
from commsan.supervisor.sandbox.gaps import isolation_gaps
from commsan.supervisor.session import supervise


def dry_run(
    command: Sequence[StrPath],
    *,
    out: StrPath = DEFAULT_OUT,
    steps: int | None = None,
    ranks: int | None = None,
    gpus_per_node: int | None = None,
    real_limit: int = simulation.REAL_BYTES >> 10,
    allow_side_effects: bool = False,
    on_hang: Literal["stop", "report"] = "stop",
    halt: bool = False,
    stall_after: float = 60.0,
    stall_limit: float | None = None,
    strict: bool = False,
    expect_backend: str | None = None,
    on_finding: Sequence[str] = (),
    config: StrPath | None = None,
    recorder: Recorder | None = None,
) -> Report:
    """Run `command`, a list of words, with its GPUs and NCCL simulated.

    The options are those of `commsan dry-run`. The job has passed only if the report has no
    `root_cause` and `is_incomplete` is false; its `dry_run` says what was covered. `job_status` is
    the command's own exit status, or 0 where commsan ended it. Raises `InputError` if the command
    cannot be started.
    """
    sizes = {"steps": steps, "ranks": ranks, "gpus_per_node": gpus_per_node}
    times = {"stall_after": stall_after, "stall_limit": stall_limit}
    words = checked_command(command, on_finding, on_hang, real_limit=real_limit, **sizes, **times)
    remove_reports(Path(out))

    def prepare(words: Sequence[str], environ: dict[str, str], spool: Path) -> Sequence[str]:
        environ[simulation.VARIABLE] = simulation.Options(gpus_per_node, real_limit << 10).encode()
        words = launching(words, ranks, spare_bytes(), environ, spool)
        return box.wrap(words, passed_through=[spool])

    options = RunOptions(
        out=Path(out).absolute(),
        limits=Limits(
            stall_after_s=stall_after,
            stall_limit_s=stall_limit,
            expect_backend=expect_backend,
        ),
        on_hang=on_hang or "stop",
        halt=halt,
        on_finding=tuple(on_finding),
        suppressions=use_config(config).suppressions,
        recorder=choose_recorder(recorder),
        prepare=prepare,
        dry_run=DryRunWatch(steps, stall_limit, stops_hangs=on_hang != "report"),
    )
    recording = Options("", strict, recorder=options.recorder, is_dry_run=True)
    with sandbox(options.out, allow_side_effects, words) as box:
        options = replace(options, gaps=isolation_gaps(box.missing))
        return supervise(words, options, recording, FlightRecorderConfig())
