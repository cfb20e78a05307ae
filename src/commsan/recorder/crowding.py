"""How the recorder spares a machine that holds all the ranks of a dry run.

The supervisor imports this too. A crowd is that number of ranks, and 0 in any other run.
"""

from __future__ import annotations

from ..model.sampling import SAMPLE_PERIOD_S
from .format import RING_SLOTS, SEGMENT_SLOTS

_FEW_RANKS = 64
_LEAST_SLOTS = 2 * SEGMENT_SLOTS  # a reader that falls behind needs a whole segment to go on from


def slowdown(crowd: int) -> float:
    """Return by how much each rank's upkeep is thinned, so that the sum stays that of a few."""
    return max(crowd / _FEW_RANKS, 1.0)


def sample_period_s(crowd: int) -> float:
    return SAMPLE_PERIOD_S * slowdown(crowd)


def ring_slots(crowd: int) -> int:
    """A rank that shares its core writes less in the time between two drains."""
    return max(RING_SLOTS >> int(slowdown(crowd)).bit_length() - 1, _LEAST_SLOTS)
