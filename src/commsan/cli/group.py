"""The command line. Each command is the `command` of the module with its name."""

from importlib import import_module

import click

from commsan.model.errors import InputError
from commsan.version import __version__

COMMANDS = (
    "diagnose",
    "run",
    "status",
    "trace",
    "dry-run",
    "check",
    "probe",
    "compare",
    "snapshot",
    "explain",
    "build",
)


class Commands(click.Group):
    """Imports only the command that is asked for, so that small inputs answer at once."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"commsan.cli.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except InputError as error:
            from commsan.render.plain import printable

            click.echo(f"commsan: {printable(str(error))}", err=True)
            ctx.exit(2)


@click.group("commsan", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="commsan", message="%(prog)s %(version)s")
def main() -> None:
    """Name the cause, the rank, the source line and the fix of a distributed PyTorch failure.

    \b
    Examples:
      commsan diagnose slurm-1234.out
      commsan run -- torchrun --nproc-per-node 4 train.py
    """
