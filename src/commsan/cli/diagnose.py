"""`commsan diagnose`."""

import sys
from typing import NoReturn

import click

from commsan.api.diagnose import diagnose
from commsan.cli.output import INCOMPLETE, Output, takes_output
from commsan.cli.progress import reading_progress
from commsan.render.plain import terminal_width, wants_colour


@click.command("diagnose")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--print",
    "field",
    type=click.Choice(["action", "hosts"]),
    help="Print only what a script needs: retry, exclude, fix or unknown; "
    "or the hosts to leave out, as `sbatch --exclude` takes them.",
)
@click.option(
    "--each",
    is_flag=True,
    help="Diagnose each PATH, and each job in a folder, apart. Sum up by cause, host and GPU.",
)
@takes_output
def command(output: Output, paths: tuple[str, ...], field: str | None, each: bool) -> None:
    """Explain a job from its logs, dumps and recordings.

    PATH is a file, a folder, an archive, or - for standard input. Of several jobs, it explains
    the newest. Exits with 0 if it finds no error, 1 if it finds one, and 2 if nothing is readable.

    \b
    Examples:
      commsan diagnose slurm-1234.out
      commsan diagnose logs/ flight-recorder.tar.gz
      kubectl logs --prefix --tail=-1 -l job-name=train | commsan diagnose -
      commsan diagnose --print action slurm-1234.out
      commsan diagnose --each logs/
    """
    if field and (each or output.format != "text"):
        raise click.UsageError("--print goes with neither --each nor --format.")
    if each:
        _diagnose_each(paths, output)
    with reading_progress() as progress:
        report = diagnose(paths, progress=progress, config=output.config)
    if not field:
        output.finish(report)
    report = output.prepare(report)
    output.write(report.action if field == "action" else ",".join(report.exclude))
    sys.exit(1 if report.root_cause else 0)


def _diagnose_each(paths: tuple[str, ...], output: Output) -> NoReturn:
    from commsan.api.each import diagnose_each
    from commsan.render.json import render_json
    from commsan.render.summary import render_summary

    if output.format not in ("text", "json"):
        raise click.UsageError("--each prints text or json.")
    with reading_progress() as progress:
        summary = diagnose_each(paths, output.config, output.prepare, progress)
    if output.format == "json":
        output.write(render_json(summary))
    else:
        output.write(render_summary(summary, wants_colour(sys.stdout), terminal_width(sys.stdout)))
    is_incomplete = any(job.status == "incomplete" for job in summary.jobs)
    sys.exit(1 if summary.causes else INCOMPLETE if is_incomplete else 0)
