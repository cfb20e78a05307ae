"""Notes the libraries through which this process communicates without being recorded.

Frameworks import many that they never use, so each is noted on evidence of use. Where there can be
none, it is noted as only loaded: that blocks a proof too, but is a gap only where it mattered.
"""

from __future__ import annotations

import sys
from typing import Any

from ..session import THREADS, contained, session

_HOROVOD = ("horovod.torch.mpi_ops", "horovod.tensorflow.mpi_ops")

# What `libraries/unrecorded` has seen. It outlasts a world, and is repeated in the next.
noted: dict[str, bool] = {}  # whether each library is only known to be loaded


def note(traffic: str, is_only_loaded: bool = False) -> None:
    noted[traffic] = is_only_loaded
    session.note_unseen(traffic, is_only_loaded)


@contained(THREADS)  # if this fails, sampling stops, so that no hang is proven without it
def look() -> None:
    """Nothing here may block, or mind being called from the sampler's thread."""
    for traffic, is_only_loaded in list(noted.items()):
        session.note_unseen(traffic, is_only_loaded)
    # Its types are written in C and cannot be wrapped, and importing it is what starts MPI.
    if sys.modules.get("mpi4py.MPI"):
        session.note_unseen("mpi4py", is_only_loaded=True)
    if any(_attribute(module, "is_initialized", bool)() for module in _HOROVOD):
        session.note_unseen("Horovod")
    rpc = _attribute("torch._C", "_distributed_rpc")
    if getattr(rpc, "_is_current_rpc_agent_set", bool)():  # its threads run the job's code
        session.note_unseen("torch.distributed.rpc")
    _look_at_nvshmem()


def _look_at_nvshmem() -> None:
    state = _attribute("nvshmem.core._internal_tracking", "_is_initialized")
    if isinstance(state, dict) and "status" in state:
        if state["status"]:
            session.note_unseen("NVSHMEM")
    elif _is_imported("nvshmem.core" if "nvshmem.core" in sys.modules else "nvshmem"):
        # These are its bare bindings, or a release that keeps its state elsewhere.
        session.note_unseen("NVSHMEM", is_only_loaded=True)


def _is_imported(module: str) -> bool:
    spec = _attribute(module, "__spec__")
    return bool(sys.modules.get(module)) and not getattr(spec, "_initializing", False)


def _attribute(module: str, name: str, default: Any = None) -> Any:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name, default)
