"""`commsan explain`."""

import re
import sys

import click

from commsan.knowledge.causes.catalogue import CAUSES, unknown_cause
from commsan.model.errors import InputError
from commsan.render.manual import render_cause, render_index
from commsan.render.plain import terminal_width, wants_colour, write_line


@click.command("explain")
@click.argument("cause", default="")
def command(cause: str) -> None:
    """Say what a cause means, how to confirm it and how to fix it.

    Without CAUSE, or with a family such as `device`, list the causes.

    \b
    Example:
      commsan explain p2p.dtype-mismatch
    """
    pasted = re.search(r"\[(.+?)\]", cause)  # "error[p2p.unmatched]:" from a report
    name = (pasted.group(1) if pasted else cause).strip().lower()
    family = [known for known in CAUSES if not name or known.startswith(f"{name.rstrip('.*')}.")]
    style = wants_colour(sys.stdout), terminal_width(sys.stdout)
    if name in CAUSES:
        write_line(render_cause(name, *style), sys.stdout)
    elif family:
        write_line(render_index(family, *style), sys.stdout)
    else:
        raise InputError(unknown_cause(name))
