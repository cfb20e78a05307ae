"""Lanes, the sequences in which a rank's calls are numbered, and their reserved groups and tags.

The recorder imports this inside the job, so it uses the standard library only.
"""

from typing import NamedTuple

EVERY_GROUP = "*"
GRAPH_REPLAYS = "CUDA graph replays"  # traffic that passes no dispatcher

BATCH_TAG = -(2**39)  # of a batched message, where it cannot match an unbatched one
SHARED_TAG = -(2**38)  # of the lane that holds all but a rank's first few tags for one peer

CONNECT = "connect"  # the kind of operation in which NCCL makes a communicator
_CONNECTION = "@connect/"
_COMMUNICATOR = "libnccl/"


class LaneKey(NamedTuple):
    """Names a group's collectives, or a rank's messages of one direction, peer and tag."""

    group: str
    direction: str = ""  # "send" or "recv"; empty for collectives
    peer: int = 0
    tag: int = 0


def connection_key(group: str, scope: str) -> str:
    """Return the name of the lane in which one of a group's communicators is made."""
    return f"{_CONNECTION}{group}/{scope}"


def is_connection(key: str) -> bool:
    return key.startswith(_CONNECTION)


def owning_group(key: str) -> str:
    """Return the group that a connection belongs to. Any other key is returned as it is."""
    return key[len(_CONNECTION) :].rpartition("/")[0] if is_connection(key) else key


def is_communicator(key: str) -> bool:
    """Tell whether a group is an NCCL communicator, whose calls the plugin has recorded."""
    return key.startswith(_COMMUNICATOR)
