"""One name for each kind of operation, however torch, NCCL or a log spells it.

The recorder imports this inside the job, so it uses the standard library only.
"""

from __future__ import annotations

from functools import lru_cache

# A kind comes before those whose names are part of its own. NCCL's barrier is called
# "all_reduce_barrier", and so comes first.
KINDS = (
    "barrier",
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
)
_BY_LETTERS = {kind.replace("_", ""): kind for kind in KINDS}


@lru_cache(maxsize=1024)
def kind_of(name: str) -> str | None:
    """Return "all_gather" for "_allgather_base_", "AllGather" or "all_gather_into_tensor"."""
    letters = name.lower().replace("_", "")
    return next((kind for each, kind in _BY_LETTERS.items() if each in letters), None)


@lru_cache(maxsize=1024)
def plain_kind_of(name: str) -> str | None:
    """Like `kind_of`, but None for a variant whose sizes mean something else, as in "AllToAllv"."""
    return _BY_LETTERS.get(name.lower().replace("_", "").removesuffix("base"))
