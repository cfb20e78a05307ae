"""`commsan compare`."""

import click

from commsan.api.compare import compare
from commsan.cli.output import prints_report
from commsan.cli.progress import reading_progress
from commsan.model.report import Report


@click.command("compare")
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, help="Allow this difference, as a share of the larger value.")
@click.option("--atol", type=float, help="Allow this difference, on top of --rtol.")
@click.option("--loss", metavar="NAME", help="The loss's tag or column, if it is not a usual one.")
@prints_report
def command(a: str, b: str, rtol: float | None, atol: float | None, loss: str | None) -> Report:
    """Find where two runs first differ.

    A and B are each a log, a TensorBoard event file, an export from W&B or MLflow, a folder or an
    archive. It reports the first step at which the loss or gradient norm differs, and whether B's
    steps got slower. Of two folders that `commsan run --fingerprint` wrote, it reports the rank,
    the operation and the line. Exits with 0 if the runs agree but for blips, 1 if they part, and
    2 if there is nothing to compare.

    \b
    Examples:
      commsan compare good.log bad.log
      commsan compare --rtol 1e-3 run1/ run2.tar.gz
      commsan compare 'wandb_export.csv#baseline' 'wandb_export.csv#fp8'
      commsan compare good-recording/ bad-recording/
    """
    with reading_progress() as progress:
        return compare(a, b, rtol=rtol, atol=atol, loss=loss, progress=progress)
