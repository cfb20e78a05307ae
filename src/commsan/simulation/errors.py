"""Tells the errors that a GPU would raise too from those that only a dry run has."""

from __future__ import annotations

from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)
_MARK = "_commsan_as_on_gpu"

# The names that a failed import would have bound, each with the module that tried it.
unbound_names: set[tuple[str | None, str]] = set()


class NotSimulated(RuntimeError):
    """The job needs something that a dry run cannot stand in for. The text names it."""


def as_on_gpu(error: _Error) -> _Error:
    """Mark an error that CUDA or NCCL would raise here, and which is therefore the job's."""
    setattr(error, _MARK, True)
    return error


def is_as_on_gpu(error: BaseException) -> bool:
    return hasattr(error, _MARK)
