"""`commsan status`."""

import contextlib
import functools
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from commsan.analysis.recordings.status import has_ended
from commsan.api.status import follow, status
from commsan.cli.output import Output, exit_status, takes_output
from commsan.model.errors import InputError
from commsan.model.report import Report
from commsan.recorder.files import write_atomically
from commsan.recorder.options import DEFAULT_OUT
from commsan.render.formats import FORMATS, render_report
from commsan.render.plain import terminal_width

_CLEAR_SCREEN = "\x1b[H\x1b[J"
_LONGEST_INTERVAL_S = 86_400


@click.command("status")
@click.argument("folder", default=DEFAULT_OUT, metavar="[DIR]")
@click.option("--watch", is_flag=True, help="Refresh it until the job ends, or until Ctrl-C.")
@click.option(
    "--interval",
    type=float,
    default=2,
    show_default=True,
    metavar="SECONDS",
    help="The time between two refreshes.",
)
@click.option(
    "-o",
    "--output",
    "file",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    metavar="FILE",
    help="Replace this file, atomically, instead of printing.",
)
@functools.partial(takes_output, formats=(*FORMATS, "prometheus"))
def command(output: Output, folder: str, watch: bool, interval: float, file: Path | None) -> None:
    """Show on one screen how a job that is being recorded stands.

    DIR is the --out of `commsan run`, by default commsan-out, or one run's folder in it. Exits
    with 0 if no error has been found, 1 if one has, and 2 if there is no run.

    \b
    Examples:
      commsan status
      commsan status --watch /shared/commsan
      commsan status --watch --format prometheus -o textfiles/commsan.prom
    """
    if not 0 < interval <= _LONGEST_INTERVAL_S:
        raise click.UsageError(f"--interval must be above 0 and at most {_LONGEST_INTERVAL_S}.")
    reports: Iterable[Report] = follow(folder, interval) if watch else [status(folder)]
    code, last = 0, ""
    with contextlib.suppress(KeyboardInterrupt) if watch else contextlib.nullcontext():
        for report in map(output.prepare, reports):
            code = exit_status(report)
            if file:
                _replace(file, render_report(report, output.format))
                continue
            text = output.rendered(report)
            if text != last and not output.write(_framed(text, report, watch, bool(last))):
                break
            last = text
    sys.exit(code)


def _framed(text: str, report: Report, watch: bool, follows: bool) -> str:
    """A terminal shows one report at a time, from its headline on. A log gets them all."""
    if not watch or terminal_width(sys.stdout) is None or os.environ.get("TERM") == "dumb":
        return "\n" * follows + text
    rows = None if has_ended(report) else max(shutil.get_terminal_size().lines - 1, 1)
    return _CLEAR_SCREEN + "\n".join(text.splitlines()[:rows])


def _replace(file: Path, text: str) -> None:
    data = f"{text}\n".encode(errors="replace")
    try:
        if file.exists() and not file.is_file():  # /dev/stdout must not be replaced
            file.write_bytes(data)
        else:
            write_atomically(file.resolve(), data, str(os.getpid()))
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}") from None
