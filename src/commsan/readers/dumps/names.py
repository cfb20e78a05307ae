"""What the name of a dump's file says: torch appends the global rank to a prefix."""

import re

from commsan.model.ranks import MAX_RANK
from commsan.readers.rank_names import global_rank_in_path

_COPY = re.compile(r" ?\(\d+\)")
_AFTER_DUMP = re.compile(r"dump[_-]?(\d{1,9})(?!\d)", re.IGNORECASE)
NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?!\d)")
_DUMP_NAME = re.compile(r"(?:trace_rank_|_dump_|(?:^|/)rank_)\d+(?:\.json|\.pkl|\.pickle)?$")


def has_dump_name(name: str) -> bool:
    return bool(_DUMP_NAME.search(name))


def series_of(name: str) -> str:
    """Return what the names of one attempt's files have in common."""
    folder, _, base = name.rpartition("/")
    return f"{folder}/{NUMBER.sub('', base)}"


def ranks_in_name(name: str) -> list[int]:
    """Return the numbers in a file's name that may be its rank, the likeliest first."""
    folder, _, base = _COPY.sub("", name).rpartition("/")
    base = re.sub(r"\.bz2$", "", base)
    folder = folder.rpartition("/")[2]
    found = [
        global_rank_in_path(base),
        *map(int, _AFTER_DUMP.findall(base)[::-1]),
        *map(int, NUMBER.findall(base)[::-1]),
        global_rank_in_path(folder),
        *map(int, _AFTER_DUMP.findall(folder)),
    ]
    return [rank for rank in found if rank is not None and rank < MAX_RANK]
