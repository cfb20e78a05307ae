"""commsan dry-run"""

from typing import Any

import click

from commsan.api.dry_run import dry_run
from commsan.cli import job_options
from commsan.cli.job_output import prints_job_report
from commsan.cli.output import INCOMPLETE, config_option, exit_status
from commsan.model.report import Report
from commsan.simulation.options import REAL_BYTES


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@job_options.job
@job_options.out(help="Where the report and the recordings go.")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="End the job once every rank has finished N training steps. Default: at its own end.",
)
@click.option(
    "--ranks",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start COMMAND as N ranks, as torchrun would. A script that spawns its own sees N GPUs.",
)
@click.option(
    "--gpus-per-node",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many GPUs each node has. Default: one for each of its ranks.",
)
@click.option(
    "--real-limit",
    type=click.IntRange(min=1),
    default=REAL_BYTES >> 10,
    show_default=True,
    metavar="KIB",
    help="The largest floating-point tensor that is really computed.",
)
@click.option(
    "--allow-side-effects",
    is_flag=True,
    help="Run even where the kernel cannot keep the job from your files or the network.",
)
@job_options.on_hang(default="stop", show_default=True, help="What a proven hang leads to.")
@job_options.halt
@job_options.stall_after
@job_options.stall_limit
@job_options.strict
@job_options.recorder
@job_options.expect_backend
@job_options.on_finding
@job_options.error_exitcode
@config_option
@prints_job_report
def command(job: tuple[str, ...], error_exitcode: int, **options: Any) -> tuple[Report, int]:
    """Run all ranks of an unmodified GPU job, without a GPU.

    Exits with 0 if it finds no error, with 1 or the job's own status if it finds one, and with 3
    if the run is incomplete.

    \b
    Examples:
      commsan dry-run --steps 2 -- torchrun --nnodes 8 --nproc-per-node 8 train.py
      commsan dry-run --ranks 4 -- python train.py
    """
    report = dry_run(job, **options)
    if report.root_cause is None:
        return report, exit_status(report)
    own = 0 if report.job_status == INCOMPLETE else report.job_status
    return report, own or error_exitcode
