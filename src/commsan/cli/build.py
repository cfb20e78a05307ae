"""`commsan build`"""

import sys

import click

from commsan.api.build import build
from commsan.render.plain import printable


@click.command("build")
@click.option(
    "--python",
    metavar="PATH",
    help="The job's Python. Default: commsan's own if it has torch, or else python3.",
)
def command(python: str | None) -> None:
    """Build the native recorder ahead, as for an image.

    It goes into COMMSAN_CACHE, by default ~/.cache/commsan.

    \b
    Example:
      COMMSAN_CACHE=/opt/commsan-cache commsan build --python /opt/venv/bin/python
    """
    report = build(python=python)
    if report.recorder != "native":
        reason = printable(report.recorder_reason)
        click.echo(f"commsan: jobs will be recorded in Python: {reason}", err=True)
        sys.exit(1)
    click.echo(f"the native recorder is ready: {printable(report.stages[0].detail)}")
