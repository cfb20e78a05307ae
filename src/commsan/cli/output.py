"""The options that every reporting command shares, and the printing of its report."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from commsan.analysis.verdict.suppressions import suppress
from commsan.model.errors import InputError
from commsan.model.report import Report
from commsan.readers.config import use_config
from commsan.render.formats import FORMATS, AnyFormat, located, render_report
from commsan.render.plain import terminal_width, wants_colour, write_line
from commsan.render.text import render_text

INCOMPLETE = 3  # the status of a dry run that found no error, but cannot vouch for the job

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Suppressions and signatures. Default: the nearest commsan.toml, here or above.",
)


def exit_status(report: Report) -> int:
    return 1 if report.root_cause else INCOMPLETE if report.is_incomplete else 0


class Output:
    """What --format, --redact and --config ask for."""

    def __init__(self, format: AnyFormat, redact: bool, config: Path | None) -> None:
        self.format = format
        self.config = use_config(config)
        self._redact: Callable[[Report], Report] | None = None
        if redact:
            from commsan.render.redaction import Redactor

            self._redact = Redactor().redact

    def prepare(self, report: Report) -> Report:
        """Suppress and redact. A name gets the same stand-in in every report that passes here."""
        report = suppress(report, self.config.suppressions)
        return self._redact(located(report, self.format)) if self._redact else report

    def take_redaction(self) -> bool:
        """Tell whether --redact is given, and leave it to the caller, who has more to redact."""
        redact, self._redact = self._redact, None
        return redact is not None

    def write(self, text: str) -> bool:
        """Print text for a terminal in its encoding, and any other format as UTF-8."""
        try:
            return write_line(text, sys.stdout, None if self.format == "text" else "utf-8")
        except OSError as error:
            raise InputError(f"cannot write the report: {error.strerror}") from None

    def rendered(self, report: Report) -> str:
        """Return a prepared report as stdout is to get it."""
        if self.format == "text":
            return render_text(report, wants_colour(sys.stdout), terminal_width(sys.stdout))
        return render_report(report, self.format)

    def finish(self, report: Report) -> NoReturn:
        """Prepare and print a report, and exit with its status."""
        report = self.prepare(report)
        self.write(self.rendered(report))
        sys.exit(exit_status(report))


def takes_output(
    run: Callable[..., None], formats: Sequence[AnyFormat] = FORMATS
) -> Callable[..., None]:
    """Give a command the shared options, and pass them to it as `output: Output`."""

    @click.option(
        "--format",
        type=click.Choice(formats),
        default="text",
        show_default=True,
        help="markdown suits a bug report; html is one self-contained page; "
        "sarif and github put findings on their lines in a pull request.",
    )
    @click.option(
        "--redact", is_flag=True, help="Replace user names, host names, addresses and home paths."
    )
    @config_option
    @functools.wraps(run)
    def command(format: AnyFormat, redact: bool, config: Path | None, **options: Any) -> None:
        run(output=Output(format, redact, config), **options)

    return command


def prints_report(produce: Callable[..., Report]) -> Callable[..., None]:
    """Give a command the shared options, print the report that it returns, and exit by it."""

    @takes_output
    @functools.wraps(produce)
    def command(output: Output, **options: Any) -> None:
        output.finish(produce(**options))

    return command
