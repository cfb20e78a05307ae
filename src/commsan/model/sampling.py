"""How often a rank's stack is sampled. The recorder imports this inside the job."""

from collections.abc import Iterable

SAMPLE_PERIOD_S = 0.25


def noticed_between(times: Iterable[int], began: float, ended: float) -> bool:
    """Tell whether a sample at one of `times` could have seen something from that stretch."""
    return any(began < time <= ended + SAMPLE_PERIOD_S * 1e9 for time in times)
