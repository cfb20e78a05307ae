"""Names in a recording that stand for no group or tag of the job's own.

The recorder imports this inside the job, so it uses the standard library only.
"""

EVERY_GROUP = "*"
GRAPH_REPLAYS = "CUDA graph replays"  # traffic that passes no dispatcher

BATCH_TAG = -(2**39)  # of a batched message, where it cannot meet an unbatched one
SHARED_TAG = -(2**38)  # of the lane that holds all but a rank's first few tags for one peer

CONNECT = "connect"  # the kind of operation in which NCCL makes a communicator
_CONNECTION = "@connect/"


def connection_key(group: str, scope: str) -> str:
    """Return the name of the lane in which one of a group's communicators is made."""
    return f"{_CONNECTION}{group}/{scope}"


def owning_group(key: str) -> str:
    """Return the group that a connection belongs to. Any other key is its own."""
    return key[len(_CONNECTION) :].rpartition("/")[0] if key.startswith(_CONNECTION) else key
