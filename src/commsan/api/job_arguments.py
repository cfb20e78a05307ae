"""Checks the arguments that `run` and `dry_run` share."""

import os
from collections.abc import Sequence

from commsan.api.paths import StrPath
from commsan.model.errors import InputError


def checked_command(
    command: Sequence[StrPath],
    on_finding: Sequence[str],
    on_hang: str | None,
    **sizes: float | None,
) -> list[str]:
    """Return the command's words. Each of `sizes` must be None or more than 0."""
    if isinstance(command, str) or isinstance(on_finding, str) or not command:
        raise InputError("give the command as a list of words, such as ['torchrun', 'train.py']")
    if on_hang not in (None, "stop", "report"):
        raise InputError(f"on_hang is {on_hang!r}; it must be 'stop' or 'report'")
    for name, size in sizes.items():
        if size is not None and not size > 0:
            raise InputError(f"{name} is {size}; it must be more than 0")
    return [os.fspath(word) for word in command]
