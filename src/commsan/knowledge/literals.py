"""Finds many literals in one pass over bytes."""

from collections.abc import Sequence

Match = tuple[int, int, int]  # the literal's index, its start and its end

ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class Literals:
    """The literals must all differ. Of those that overlap, `find` gives the first to end."""

    def __init__(self, literals: Sequence[bytes]) -> None:
        # The first is faster, but its wheels come late for each new Python.
        try:
            from ahocorasick_rs import BytesAhoCorasick, Implementation
        except ImportError:
            from daachorse import DoubleArrayAhoCorasick

            self._spare = DoubleArrayAhoCorasick(list(literals))
            self._automaton = None
        else:
            self._automaton = BytesAhoCorasick(literals, implementation=Implementation.DFA)

    def find(self, data: bytes, overlapping: bool = False) -> list[Match]:
        if self._automaton:
            return self._automaton.find_matches_as_indexes(data, overlapping=overlapping)
        found = self._spare.find_overlapping(data) if overlapping else self._spare.find(data)
        return [(index, start, end) for start, end, index in found]
