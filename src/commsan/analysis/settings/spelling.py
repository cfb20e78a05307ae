"""Which known word a mistyped one was meant to be."""

from collections.abc import Iterable
from difflib import get_close_matches


def nearest(word: str, known: Iterable[str], limit: int) -> str | None:
    """Return the known word that is most like this one, with up to `limit` letters wrong."""
    candidates = {each.upper(): each for each in known if abs(len(each) - len(word)) <= limit}
    # difflib wants the share of letters that match. The extra hundredth absorbs rounding.
    cutoff = max(0.0, 1 - (limit + 0.01) / max(len(word), 1))
    matches = get_close_matches(word.upper(), candidates, n=1, cutoff=cutoff)
    return candidates[matches[0]] if matches else None
