"""The command line."""

from commsan.cli.group import main

__all__ = ["main"]
