"""Counts and lists, as people read them."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(names: Iterable[str], limit: int = 4) -> str:
    """Return the first `limit` different names, and then a count of the rest."""
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - limit
    return ", ".join(distinct[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def duration(seconds: float) -> str:
    """Return "4.2 ms", "0.30 s" or "12.5 s"."""
    if seconds >= 0.0995 or not seconds:
        return f"{seconds:,.{2 if 0 < seconds < 10 else 1 if 10 <= seconds < 100 else 0}f} s"
    return f"{seconds * 1000:.2g} ms"
