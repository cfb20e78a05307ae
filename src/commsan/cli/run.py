"""commsan run"""

from collections.abc import Callable
from typing import Any

import click

from commsan.api.run import run
from commsan.cli import job_options
from commsan.cli.job_output import prints_job_report
from commsan.cli.output import config_option
from commsan.model.report import Report
from commsan.recorder.flight_recorder import VARIABLES, FlightRecorderConfig
from commsan.recorder.nccl.setup import DEVICE_COST, MODES
from commsan.recorder.options import PROTECT_BYTES

_SWITCHES = {
    "dump-on-timeout": "Dump when a collective times out. Default: on.",
    "include-stack-trace": "Keep each call's stack. Default: on.",
    "include-only-active": "Leave out completed calls. Default: off.",
    "extra-dump-on-exec": "Dump when a group is aborted too; that can end the job. Default: off.",
}


def _flight_recorder_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, text in reversed(_SWITCHES.items()):
        flag, target = f"flight-recorder-{name}", name.replace("-", "_")
        disable = click.option(f"--disable-{flag}", f"not_{target}", is_flag=True, hidden=True)
        switch = click.option(f"--{flag}/--no-{flag}", target, default=None, help=text)
        command = switch(disable(command))
    command = click.option(
        "--flight-recorder-trace-buffer-size",
        "trace_buffer_size",
        type=click.IntRange(min=0),
        metavar="N",
        help="Calls that Flight Recorder keeps. Default: 2000.",
    )(command)
    return click.option(
        "--flight-recorder-dump-path",
        "dump_path",
        metavar="PATH",
        help="A folder or a prefix for the dumps. Default: under --out.",
    )(command)


@click.command("run", context_settings={"allow_interspersed_args": False})
@job_options.job
@job_options.out(help="Where the report and the recordings go. Give every node the same.")
@click.option(
    "--run-id",
    metavar="NAME",
    help="Joins the nodes of one run. Default: the scheduler's job, or the rendezvous port.",
)
@job_options.on_hang(help="What a proven hang leads to. Default: stop on Gloo, report on NCCL.")
@job_options.halt
@job_options.stall_after
@job_options.stall_limit
@job_options.strict
@click.option(
    "--protect",
    is_flag=True,
    help="Send from private copies, so that a buggy job computes the right answer. "
    "Costs a copy for each isend.",
)
@click.option(
    "--protect-limit",
    type=click.IntRange(min=1),
    default=PROTECT_BYTES >> 20,
    show_default=True,
    metavar="MIB",
    help="The most that --protect holds on a rank.",
)
@click.option(
    "--fingerprint",
    is_flag=True,
    help="Hash what each call takes and gives, to find corruption and for compare. "
    "Costs a pass over each tensor.",
)
@click.option(
    "--check-training",
    is_flag=True,
    help="Also compare replicas' weights and batches. Costs a pass over them at a few steps.",
)
@job_options.recorder
@click.option(
    "--nccl-plugin",
    type=click.Choice(MODES),
    default="calls",
    show_default=True,
    help="What NCCL itself reports: calls, whoever makes them; or also, with device, their "
    f"completion and graph replays. For that, {DEVICE_COST}.",
)
@job_options.expect_backend
@job_options.on_finding
@job_options.error_exitcode
@config_option
@_flight_recorder_options
@prints_job_report
def command(job: tuple[str, ...], error_exitcode: int, **options: Any) -> tuple[Report, int]:
    """Run an unmodified job under the sanitizer.

    \b
    Examples:
      commsan run -- torchrun --nproc-per-node 4 train.py
      srun commsan run --out /shared/commsan -- torchrun --nnodes 8 ... train.py
    """
    flight = {name: options.pop(name) for name in VARIABLES}
    flight.update({name: False for name in VARIABLES if options.pop(f"not_{name}", False)})
    report = run(job, flight_recorder=FlightRecorderConfig(**flight), **options)
    return report, report.job_status or (error_exitcode if report.root_cause else 0)
