"""Run an unmodified job under the sanitizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from commsan.api.job_arguments import checked_command
from commsan.api.paths import StrPath
from commsan.model.recording import Limits
from commsan.model.report import Report
from commsan.readers.config import use_config
from commsan.recorder.flight_recorder import FlightRecorderConfig
from commsan.recorder.nccl.setup import Mode, choose_mode
from commsan.recorder.options import DEFAULT_OUT, PROTECT_BYTES, Options, Recorder, choose_recorder
from commsan.supervisor.native.nccl_plugin import prepare_plugin
from commsan.supervisor.options import RunOptions
from commsan.supervisor.session import supervise


def run(
    command: Sequence[StrPath],
    *,
    out: StrPath = DEFAULT_OUT,
    run_id: str | None = None,
    on_hang: Literal["stop", "report"] | None = None,
    halt: bool = False,
    stall_after: float = 60.0,
    stall_limit: float | None = None,
    strict: bool = False,
    protect: bool = False,
    protect_limit: int = PROTECT_BYTES >> 20,
    fingerprint: bool = False,
    check_training: bool = False,
    expect_backend: str | None = None,
    on_finding: Sequence[str] = (),
    flight_recorder: FlightRecorderConfig | None = None,
    config: StrPath | None = None,
    recorder: Recorder | None = None,
    nccl_plugin: Mode = "calls",
) -> Report:
    """Run `command`, a list of words, to its end. The options are those of `commsan run`.

    The report's `job_status` is the command's own exit status, or 0 where commsan stopped it.
    Where several nodes share `out`, each returns the report on the whole job.
    Raises `InputError` if the command cannot be started.
    """
    sizes = {"stall_after": stall_after, "stall_limit": stall_limit, "protect_limit": protect_limit}
    words = checked_command(command, on_finding, on_hang, **sizes)
    options = RunOptions(
        out=Path(out).absolute(),
        run_id=run_id,
        limits=Limits(
            stall_after_s=stall_after, stall_limit_s=stall_limit, expect_backend=expect_backend
        ),
        on_hang=on_hang,
        halt=halt,
        fingerprint=fingerprint,
        on_finding=tuple(on_finding),
        suppressions=use_config(config).suppressions,
        recorder=choose_recorder(recorder),
        nccl=prepare_plugin(choose_mode(nccl_plugin)),
    )
    protect_bytes = protect_limit << 20 if protect else 0
    recording = Options(
        "",
        strict,
        protect_bytes,
        fingerprint,
        check_training=check_training,
        recorder=options.recorder,
        nccl_plugin=options.nccl.path,
    )
    return supervise(words, options, recording, flight_recorder or FlightRecorderConfig())
