"""Which line has more stack samples than it should."""

from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from math import sqrt

from commsan.model.frames import Frame, outside_torch, path_of

Stack = tuple[Frame, ...]  # innermost first
Path = tuple[tuple[str, int], ...]  # as `path_of` gives it

MAJORITY = 0.6


def hot_line(
    samples: Iterable[Stack], usual: Iterable[Stack], scale: float, least_sigmas: float = 0.0
) -> tuple[Stack, float]:
    """Return the stack of the deepest line that holds most of the excess, and its excess samples.

    `scale` times the `usual` samples of a line are expected. An excess counts if it is at least
    `least_sigmas` standard deviations.
    """
    seen, expected = Counter(samples), _by_path(Counter(usual))
    excesses = {}
    for path, count in _by_path(seen).items():
        excess = count - scale * expected[path]
        if excess > 0 and excess >= least_sigmas * sqrt(count + scale**2 * expected[path]):
            excesses[path] = excess
    least = MAJORITY * max(excesses.values(), default=0)
    large = (path for path, excess in excesses.items() if excess >= least)
    hot = max(large, key=lambda path: (len(path), excesses[path]), default=())
    for stack in seen if hot else ():
        if path_of(stack)[: len(hot)] == hot:
            return outside_torch(stack)[: len(hot)][::-1], excesses[hot]
    return (), 0.0


def own_frames(stack: Stack, others: Iterable[Stack]) -> Stack:
    """Return a stack without the outer frames that it shares with all the others."""
    paths = set(filter(None, map(path_of, set(others))))
    depths = zip(path_of(stack), *paths, strict=False) if paths else ()
    shared = len(list(takewhile(lambda lines: len(set(lines)) == 1, depths)))
    return outside_torch(stack)[shared:][::-1]


def _by_path(stacks: Counter[Stack]) -> Counter[Path]:
    counts: Counter[Path] = Counter()
    for stack, count in stacks.items():
        path = path_of(stack)
        for depth in range(1, len(path) + 1):
            counts[path[:depth]] += count
    return counts
