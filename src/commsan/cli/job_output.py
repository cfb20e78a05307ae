"""--format for the commands that start a job, whose stdout is otherwise the job's."""

import contextlib
import fcntl
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from commsan.cli.output import Output
from commsan.model.errors import InputError
from commsan.model.report import Report
from commsan.render.formats import FORMATS, Format


def prints_job_report(start: Callable[..., tuple[Report, int]]) -> Callable[..., None]:
    """Add --format and --redact to a command that returns its report and its exit status."""

    @click.option(
        "--format",
        type=click.Choice(FORMATS),
        help="Also print the last report on stdout. The job's own stdout then goes to stderr.",
    )
    @click.option(
        "--redact",
        is_flag=True,
        help="Replace user names, host names, addresses and home paths in what --format prints.",
    )
    @functools.wraps(start)
    def command(format: Format | None, redact: bool, **options: Any) -> None:
        if format is None:
            if redact:
                raise click.UsageError("--redact applies only to what --format prints.")
            sys.exit(start(**options)[1])
        output = Output(format, redact, options.get("config"))
        with _stdout_to_stderr():
            report, status = start(**options)
        try:
            output.write(output.rendered(output.prepare(report)))
        except InputError as error:
            if not status:
                raise
            click.echo(f"commsan: {error}", err=True)  # the job's failure matters more
        sys.exit(status)

    return command


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    try:
        kept = fcntl.fcntl(1, fcntl.F_DUPFD_CLOEXEC, 3)
        os.dup2(2, 1)
    except OSError:
        raise InputError("--format needs both stdout and stderr to be open") from None
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
