"""commsan dry-run"""

from typing import Any

import click

from commsan.api.dry_run import dry_run
from commsan.cli.job_output import prints_job_report
from commsan.model.report import Report
from commsan.recorder.options import DEFAULT_OUT
from commsan.simulation.options import REAL_BYTES


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@click.argument("job", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--out", default=DEFAULT_OUT, show_default=True, metavar="DIR")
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
@prints_job_report
def command(job: tuple[str, ...], **options: Any) -> tuple[Report, int]:
    """Run all the ranks of an unmodified GPU job on this machine, without a GPU."""
    report = dry_run(job, **options)
    return report, report.job_status or (1 if report.root_cause else 0)
