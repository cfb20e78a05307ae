"""Why ranks that have all made a call can still miss each other on TorchComms' Gloo backend."""

from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.ops import Op
from commsan.model.recording import ANY_TAG

_BACKEND = "torchcomms:gloo"
_SPLITS_FIX = (
    "On TorchComms' Gloo backend, a split's members meet only if each has been a member of as many "
    "earlier splits of that communicator. Give every rank a part in each split, if only of itself."
)
_MESSAGES_FIX = (
    "On TorchComms' Gloo backend, calls meet only if each rank has made as many on that "
    "communicator, messages included. Give each pair that exchanges messages a split of its own."
)


def miscounted_fix(recorded: RecordedWorld, op: Op) -> str:
    """Return advice for an operation that all have entered, if that backend's counting fits."""
    if op.kind == "split":
        # A split's lane is named after its parent's key.
        parents = (group for key, group in recorded.groups.items() if f"/{key}/" in op.group)
        is_gloo = any(_BACKEND in group.backends.values() for group in parents)
        return _SPLITS_FIX if is_gloo else ""
    if op.backend != _BACKEND or op.group not in recorded.groups:
        return ""
    messages = dict.fromkeys(recorded.groups[op.group].ranks, 0)
    for key, lanes in recorded.lanes.items():
        for rank, lane in lanes.items() if key.group == op.group and key.tag == ANY_TAG else ():
            messages[rank] = messages.get(rank, 0) + lane.count
    return _MESSAGES_FIX if len(set(messages.values())) > 1 else ""
