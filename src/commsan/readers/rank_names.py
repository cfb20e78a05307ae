"""The rank that a file's name or a heading states, as in "rank3.log" or "rank=3 host=gpu1"."""

import re
from typing import NamedTuple

_RANK = re.compile(
    r"(?i)(?<![a-z])(?:(?P<local>local[ _-]?)|(?P<other>(?:node|machine|group|low|[tpdmec]p)[_-])"
    r"|global|world|my)?rank[ =:_.-]{0,2}(?P<number>\d{1,7})(?!\d)"
)
# In the name of an experiment, such as lora_rank8 or rank_64_lr3e-4, the rank is an adapter's.
_EXPERIMENT = re.compile(r"(?i)(?:^|[_.-])(?:q?lora|alpha|lr[_-]?\d)")
_WORD = re.compile(r"[^\s/]+")


class NamedRank(NamedTuple):
    """A number that a name calls a rank."""

    number: int
    is_local: bool  # within its node


def ranks_in_text(text: str) -> list[NamedRank]:
    """Return the global and local ranks, but not a node's, a group's or an adapter's."""
    text = _WORD.sub(lambda word: "" if _EXPERIMENT.search(word[0]) else word[0], text)
    return [
        NamedRank(int(found["number"]), bool(found["local"]))
        for found in _RANK.finditer(text)
        if not found["other"]
    ]


def rank_in_path(path: str) -> NamedRank | None:
    """Return the rank in a file's name or else in its folder's, a global one before a local."""
    for part in reversed(path.replace("\\", "/").split("/")[-2:]):
        if ranks := ranks_in_text(part):
            return min(reversed(ranks), key=lambda rank: rank.is_local)
    return None


def global_rank_in_path(path: str) -> int | None:
    rank = rank_in_path(path)
    return rank.number if rank and not rank.is_local else None
