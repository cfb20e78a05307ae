"""The options that `run` and `dry-run` share."""

import functools
import shlex

import click

from commsan.recorder.options import DEFAULT_OUT, DEFAULT_VARIABLE, RECORDERS

_SECONDS = click.FloatRange(min=0, min_open=True)


def _words(context: click.Context, option: click.Parameter, text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


job = click.argument(
    "job", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED
)
halt = click.option("--halt", is_flag=True, help="Stop the job at its first error.")
stall_after = click.option(
    "--stall-after",
    type=_SECONDS,
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="Warn when ranks have waited this long.",
)
stall_limit = click.option(
    "--stall-limit",
    type=_SECONDS,
    metavar="SECONDS",
    help="Stop the job when ranks have waited this long. Default: never.",
)
strict = click.option(
    "--strict",
    is_flag=True,
    help="Also catch results read before their wait. Slows every tensor call.",
)
recorder = click.option(
    "--recorder",
    type=click.Choice(RECORDERS),
    help="auto records in Python until the native recorder is built; native waits for it. "
    f"Default: {DEFAULT_VARIABLE}, or auto.",
)
expect_backend = click.option(
    "--expect-backend", metavar="NAME", help="Report an error unless this backend does the work."
)
on_finding = click.option(
    "--on-finding",
    metavar="COMMAND",
    callback=_words,
    help="Run this, with no shell, for each error or warning, given as JSON on stdin.",
)
error_exitcode = click.option(
    "--error-exitcode",
    type=click.IntRange(0, 255),
    default=1,
    show_default=True,
    metavar="N",
    help="The status where there is an error and the job has not failed by itself.",
)
# Each command gives these a help of its own.
out = functools.partial(
    click.option,
    "--out",
    default=DEFAULT_OUT,
    show_default=True,
    metavar="DIR",
)
on_hang = functools.partial(
    click.option,
    "--on-hang",
    type=click.Choice(["stop", "report"]),
)
