"""How each backend behaves, in the ways that change a verdict.

The recorder imports this inside the job, so it uses the standard library only.
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple


class Traits(NamedTuple):
    """The defaults are those of an unknown backend: whichever lets the least be proven."""

    is_known: bool = False
    # False where calls return at once and no data moves, so that no ranks need to agree.
    communicates: bool = True
    # Calls are queued on a device's streams: wait() orders a stream and does not mean completion,
    # and neither a dropped handle nor a freed buffer cancels the work.
    runs_ahead: bool = True
    # A message meets the receive of its own tag, rather than the next one from its sender.
    matches_tags: bool = False
    # A group's first call, or else its creation, blocks until every member has connected.
    connects_lazily: bool = False
    # Who fills Flight Recorder: the backend itself with its watchdog, or torch's generic hook.
    flight_recorder: Literal["", "gloo", "watchdog", "hook"] = ""
    # The reductions are known, so results can be checked against the inputs.
    has_known_arithmetic: bool = False


_GLOO = Traits(
    is_known=True,
    runs_ahead=False,
    matches_tags=True,
    flight_recorder="gloo",
    has_known_arithmetic=True,
)
_NCCL = Traits(
    is_known=True, connects_lazily=True, flight_recorder="watchdog", has_known_arithmetic=True
)
# By what a backend's name() returns. From torch 2.15, backend="nccl" makes an "nccl2".
_TRAITS = {
    "gloo": _GLOO,
    "nccl": _NCCL,
    "nccl2": _NCCL._replace(flight_recorder="hook"),
    "nccl-lazy": _NCCL._replace(flight_recorder="hook"),
    "mpi": Traits(is_known=True, runs_ahead=False, matches_tags=True),
    "fake": Traits(is_known=True, communicates=False, runs_ahead=False, matches_tags=True),
    "torchcomms:gloo": Traits(is_known=True, runs_ahead=False),
    "torchcomms:nccl": Traits(is_known=True),
    "torchcomms:ncclx": Traits(is_known=True),
    # An operation that no backend serves, such as the making of a group, blocks its caller.
    "": Traits(is_known=True, runs_ahead=False, matches_tags=True),
}


@cache
def traits_of(backend: str) -> Traits:
    return _TRAITS.get(backend, Traits())
