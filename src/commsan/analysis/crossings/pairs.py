"""The calls that two ranks made together in one group, and what can be wrong with one pair."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from commsan.model.ops import CARRYING, Op

Calls = Mapping[int, Op]  # one rank's, by their sequence number
Pair = tuple[Op, Op]
Way = Literal[
    "subjects",  # the calls serve different modules or parameters
    "order",  # the ranks make the same few calls in different orders, and are then in step again
    "shift",  # one rank is some calls ahead of the other
]


class Crossing(NamedTuple):
    """The first pair of calls that shows a fault."""

    way: Way
    pair: Pair

    @property
    def seq(self) -> int:
        return self.pair[0].seq or 0


def paired(one: Calls, other: Calls) -> list[Pair]:
    """Once two calls are of different kinds, the ranks' later ones do not belong together."""
    pairs = []
    for seq in sorted(one.keys() & other.keys()):
        if one[seq].kind != other[seq].kind:
            break
        if one[seq].kind in CARRYING:
            pairs.append((one[seq], other[seq]))
    return pairs
