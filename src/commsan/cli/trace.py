"""`commsan trace`."""

import click

from commsan.api.trace import trace
from commsan.cli.output import Output, takes_output
from commsan.cli.progress import reading_progress


@click.command("trace")
@click.argument("paths", nargs=-1, required=True, metavar="DIR...")
@click.option(
    "-o", "--out", required=True, metavar="FILE", help="The file to write; .gz compresses it."
)
@click.option(
    "--steps",
    metavar="RANGES",
    help="Such as 10-20 or 100-. Default: all, or the last 100,000 calls.",
)
@click.option(
    "--ranks",
    metavar="RANGES",
    help="Such as 0-3,8. Default: all, or 64 with those that findings name.",
)
@takes_output
def command(
    output: Output, paths: tuple[str, ...], out: str, steps: str | None, ranks: str | None
) -> None:
    """Write a recording as a trace, to open at ui.perfetto.dev.

    DIR is what `commsan run --out` wrote or is writing, or an archive of it. The trace has each
    rank's steps, calls and waits, with an arrow for each message. Exits with 0 once it is
    written, and 2 if there is nothing to draw.

    \b
    Examples:
      commsan trace commsan-out -o trace.json
      commsan trace node0/ node1/ -o trace.json.gz --steps 10-20 --ranks 0-3,8
    """
    with reading_progress() as progress:
        redact = output.take_redaction()
        report = trace(paths, out, steps=steps, ranks=ranks, redact=redact, progress=progress)
    output.finish(report)
