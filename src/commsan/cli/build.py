"""`commsan build`"""

import sys

import click

from commsan.api.build import build
from commsan.render.plain import printable

_LOSSES = ("jobs will be recorded in Python", "direct calls to NCCL will not be seen")


@click.command("build")
@click.option(
    "--python",
    metavar="PATH",
    help="The job's Python. Default: commsan's own if it has torch, or else python3.",
)
def command(python: str | None) -> None:
    """Build the native recorder and NCCL's plugin ahead, as for an image.

    They go into COMMSAN_CACHE, by default ~/.cache/commsan.

    \b
    Example:
      COMMSAN_CACHE=/opt/commsan-cache commsan build --python /opt/venv/bin/python
    """
    report = build(python=python)
    for stage, loss in zip(report.stages, _LOSSES, strict=True):
        if stage.status == "passed":
            click.echo(f"the {stage.name} is ready: {printable(stage.detail)}")
        else:
            click.echo(f"commsan: {loss}: {printable(stage.detail)}", err=True)
    if report.recorder != "native":
        sys.exit(1)
