"""How each backend behaves, in the ways that change a verdict.

The recorder imports this inside the job, so it uses the standard library only.
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple


class Traits(NamedTuple):
    """A backend's behaviour. The defaults, for an unknown one, allow the fewest proofs."""

    is_known: bool = False
    alias: str = ""  # the name by which a job may have asked for it
    # False where calls return at once and no data moves, so that no ranks need to agree.
    communicates: bool = True
    # Calls are queued on a device's streams: wait() orders a stream and does not mean completion,
    # and neither a dropped handle nor a freed buffer cancels the work.
    runs_ahead: bool = True
    # A receive takes the next message from its sender, whatever its tag.
    ignores_tags: bool = False
    # A group's first call, or else its creation, blocks until every member has connected.
    connects_lazily: bool = False
    # When two ranks' unbatched messages get a communicator of their own. "lazy": only in a group
    # that was made without a device_id.
    pair_communicators: Literal["never", "lazy", "always"] = "never"
    # Splitting a group waits for all its ranks, and not only for those of the caller's part.
    splits_whole_parent: bool = False
    # It starts a batch's messages together as the batch ends, even on the host.
    defers_batches: bool = False
    # A thread of its own aborts the process when an operation outlasts the timeout.
    has_watchdog: bool = False
    # Who fills Flight Recorder: the backend itself with its watchdog, or torch's generic hook.
    flight_recorder: Literal["", "gloo", "watchdog", "hook"] = ""
    # The reductions are known, so results can be checked against the inputs.
    has_known_arithmetic: bool = False
    # Whose rows of `_ACCESS` say how its operators treat strides.
    strides_as: Literal["", "gloo", "nccl"] = ""


LIBNCCL = "libnccl"  # NCCL itself, called by something other than torch

_GLOO = Traits(
    is_known=True,
    runs_ahead=False,
    flight_recorder="gloo",
    has_known_arithmetic=True,
    strides_as="gloo",
)
_NCCL = Traits(
    is_known=True,
    alias="nccl",
    ignores_tags=True,
    connects_lazily=True,
    splits_whole_parent=True,
    has_watchdog=True,
    flight_recorder="hook",
    has_known_arithmetic=True,
    strides_as="nccl",
)
_SERVERS_KERNELS = (
    *("custom-all-reduce", "quick-reduce", "symmetric-memory"),
    *("flashinfer", "aiter", "mscclpp"),
)
# TorchComms connects as a communicator is made, drops tags, and has its own Flight Recorder.
_TORCHCOMMS = Traits(is_known=True, ignores_tags=True, defers_batches=True)
_TORCHCOMMS_NCCL = _TORCHCOMMS._replace(splits_whole_parent=True, has_watchdog=True)
# By what a backend's name() returns. From torch 2.15, backend="nccl" makes an "nccl2".
_TRAITS = {
    "gloo": _GLOO,
    "nccl": _NCCL._replace(flight_recorder="watchdog", pair_communicators="lazy"),
    "nccl2": _NCCL,
    "nccl-lazy": _NCCL._replace(pair_communicators="always"),
    LIBNCCL: Traits(is_known=True, alias="nccl", ignores_tags=True, connects_lazily=True),
    "mpi": Traits(is_known=True, runs_ahead=False),
    "fake": Traits(is_known=True, communicates=False, runs_ahead=False),
    "torchcomms:gloo": _TORCHCOMMS._replace(runs_ahead=False),
    "torchcomms:nccl": _TORCHCOMMS_NCCL,
    "torchcomms:ncclx": _TORCHCOMMS_NCCL,
    # Inference servers' own implementations.
    **dict.fromkeys(_SERVERS_KERNELS, Traits(is_known=True)),
    "cpu-shm": Traits(is_known=True, runs_ahead=False),
    # An operation that no backend serves, such as the making of a group, blocks its caller.
    "": Traits(is_known=True, runs_ahead=False),
}


@cache
def traits_of(backend: str) -> Traits:
    return _TRAITS.get(backend, Traits())


# How an operator gets at a tensor that it has not refused.
#   "memory": as one block from its first element on, whatever the strides.
#   "clone": through a copy without gaps, whose dimensions lie in the same order.
#   "staged": through a contiguous buffer, which the call's other side meets as it lies in memory.
#   "": by index, so that any strides are right; or else it is not known.
Access = Literal["", "memory", "clone", "staged"]


class Accesses(NamedTuple):
    """How one operator treats the strides of its inputs and of its outputs."""

    inputs: Access = ""
    outputs: Access = ""
    before: tuple[int, int] | None = None  # the release of torch from which it no longer holds


_RAW = Accesses("memory", "memory")
_RAW_ON_BOTH = ("allreduce_", "reduce_", "broadcast_", "scatter_", "alltoall_base_")
_RAW_ON_NCCL = (
    *("allreduce_coalesced_", "gather_", "alltoall_", "send", "recv_"),
    *("_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)
# By c10d operator. Gloo's rows are measured by a test, and NCCL's are from ProcessGroupNCCL.cpp.
_ACCESS = {
    "gloo": {
        **dict.fromkeys(_RAW_ON_BOTH, _RAW),
        "reduce_scatter_": Accesses("clone", "memory"),
        "_reduce_scatter_base_": Accesses("clone"),
        "reduce_scatter_tensor_coalesced_": Accesses("clone"),
    },
    "nccl": {
        **dict.fromkeys((*_RAW_ON_BOTH, *_RAW_ON_NCCL), _RAW),
        "allgather_": Accesses("memory", "staged", before=(2, 9)),
        "reduce_scatter_": Accesses("staged", "memory", before=(2, 9)),
    },
}


def accesses_of(traits: Traits, operator: str, release: tuple[int, ...]) -> Accesses:
    found = _ACCESS.get(traits.strides_as, {}).get(operator, Accesses())
    return Accesses() if found.before and release >= found.before else found
