"""Slurm's notation for lists of tasks and hosts."""

import itertools
import re
from collections.abc import Iterator

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_MOST_HOSTS = 100_000


def expand_ranges(ranges: str, most: int) -> list[str]:
    """Expand "01-03,07" as far as `most` numbers, keeping leading zeros."""
    numbers = (
        str(number).zfill(len(first))
        for first, last in _RANGE.findall(ranges)
        for number in range(int(first), int(last or first) + 1)
    )
    return list(itertools.islice(numbers, most))


def expand_hosts(nodelist: str) -> tuple[str, ...]:
    """Expand "gpu[01-03,07],login". A list that makes no sense names no host."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist):
        choices = list(_choices(pattern))
        hosts += itertools.islice(map("".join, itertools.product(*choices)), _MOST_HOSTS)
        if not all(choices) or len(hosts) >= _MOST_HOSTS:
            return ()
    return tuple(hosts)


def _choices(pattern: str) -> Iterator[list[str]]:
    """Yield what each piece of a host's name may be. A malformed range can be nothing."""
    for index, piece in enumerate(re.split(r"\[([^\]]*)\]", pattern)):
        if index % 2 == 0:
            yield [piece]
        elif all(map(_RANGE.fullmatch, piece.split(","))):
            yield expand_ranges(piece, _MOST_HOSTS)
        else:
            yield []
