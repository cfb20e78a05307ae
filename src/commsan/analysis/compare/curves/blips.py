"""Tells a difference that lasts from a blip, after which the runs agree again."""

import math
from typing import NamedTuple

from commsan.analysis.compare.curves.first_difference import (
    SETTLED,
    Comparison,
    Stretch,
    Tolerance,
    compare_axes,
)

LONGEST_BLIP = 3  # shared steps
_MOST_IN_BLIPS = 0.01  # of the shared steps; a difference that comes back more often is no blip
_ROUNDING = 1e-3
_ONE_SIDED = 0.9


class Blips(NamedTuple):
    """One metric's blips, with the comparison that found them."""

    comparison: Comparison
    stretches: list[Stretch]

    @property
    def first_step(self) -> int:
        return self.stretches[0].first.a.step


def without_blips(
    compared: list[Comparison], tolerance: Tolerance
) -> tuple[list[Comparison], list[Blips]]:
    """Take out the blips that come before any lasting difference, so that they do not hide it."""
    onset = min(map(_onset, compared))
    kept, blips = [], []
    for comparison in compared:
        # A blip just before a drift, in whichever metric, is how the drift began.
        limit = onset - SETTLED * max(comparison.a.interval, comparison.b.interval)
        early = [stretch for stretch in comparison.stretches if stretch.last.a.step < limit]
        if tolerance.is_exact and math.isfinite(onset):
            # So is a last digit that differs, as a drift shows there long before it shows always.
            signs = (n for n, each in enumerate(early) if each.first.relative < _ROUNDING)
            early = early[: next(signs, None)]
        if early:
            blips.append(Blips(comparison, early))
            comparison = compare_axes(comparison.a, comparison.b, tolerance, early[-1].last.a.step)
        kept.append(comparison)
    return kept, blips


def _onset(comparison: Comparison) -> float:
    """Return the first step of a difference that is more than a blip, or infinity."""
    brief = []
    for stretch in comparison.stretches:
        if not stretch.is_over or stretch.differing > LONGEST_BLIP:
            break
        brief.append(stretch)
    often = max(LONGEST_BLIP, _MOST_IN_BLIPS * comparison.shared)
    rest = comparison.stretches[len(brief) * (sum(s.differing for s in brief) <= often) :]
    return rest[0].first.a.step if rest else math.inf


def course_of(comparison: Comparison, unit: str) -> str:
    """Say what became of a difference that is no blip."""
    last, count = comparison.stretches[-1], len(comparison.stretches)
    if last.is_over or last.differing <= LONGEST_BLIP:
        if count > 1:
            return f"it comes and goes, in {count:,} stretches"
        if last.is_over:
            return f"it lasts for {last.differing:,} shared {unit}s, and then ends"
        return f"too few {unit}s follow to tell a lasting drift from a blip"
    course = f"a lasting drift, from {unit} {last.first.a.step} to the end"
    if not math.isfinite(last.last.relative):
        return course
    share = last.b_higher / last.differing
    if 1 - _ONE_SIDED < share < _ONE_SIDED:
        return f"{course}; neither run stays above the other"
    side = "higher" if share > 0.5 else "lower"
    apart = f"{last.last.relative * 100:.2g}% apart at {unit} {last.last.a.step}"
    return f"{course}; {comparison.b.run.name} is {side}, and they are {apart}"
