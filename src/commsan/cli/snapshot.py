"""`commsan snapshot`"""

import sys

import click

from commsan.api.snapshot import snapshot
from commsan.cli.output import prints_report
from commsan.collect.snapshot.watch import WATCH_S
from commsan.model.report import Report


@click.command("snapshot")
@click.option(
    "--out",
    required=True,
    metavar="DIR",
    help="Where the evidence goes. Nodes, and later snapshots, may share it.",
)
@click.option(
    "--pid",
    type=click.IntRange(min=1),
    metavar="PID",
    help="Look only at this process and those under it. Default: all of yours.",
)
@prints_report
def command(out: str, pid: int | None) -> Report:
    """Collect evidence from a job that is hung now and was never wrapped.

    Run it on each of the job's nodes. It only reads, and the job goes on.

    \b
    Examples:
      srun --jobid 1234 --overlap --ntasks-per-node 1 commsan snapshot --out hung
      commsan diagnose hung
    """
    if sys.stderr.isatty():
        click.echo(f"commsan: watching for up to {WATCH_S:.0f} s", err=True)
    return snapshot(out, pid=pid)
