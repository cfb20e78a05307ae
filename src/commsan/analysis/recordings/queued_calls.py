"""Collectives that every host has queued, but in orders that their devices cannot all follow."""

from collections import Counter, defaultdict, deque
from functools import lru_cache

from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.ops import SYNCHRONISING, Op

_Place = tuple[str, int | None]


@lru_cache(maxsize=1)  # each rank of one world asks in turn
def stuck_by_order(recorded: RecordedWorld) -> dict[int, Op]:
    """Return where each rank's device stops, if it runs one call after the other.

    Only groups with unfinished work count, and only calls that hold up the next.
    """
    queues = {
        rank: deque(
            op
            for op in summary.recent
            if op.group in summary.device_busy and recorded.is_counted(op.group)
            if op.kind in SYNCHRONISING and op.state == "completed" and not _is_async(op)
        )
        for rank, summary in recorded.ranks.items()
    }
    parties = Counter((op.group, op.seq) for queue in queues.values() for op in queue)
    arrived: dict[_Place, list[int]] = defaultdict(list)
    moving = list(queues)
    while moving:
        if queue := queues[rank := moving.pop()]:
            place = queue[0].group, queue[0].seq
            arrived[place].append(rank)
            if len(arrived[place]) == parties[place]:
                for party in arrived[place]:
                    queues[party].popleft()
                moving += arrived[place]
    return {rank: queue[0] for rank, queue in queues.items() if queue}


def _is_async(op: Op) -> bool:
    return any(
        "async_op=True" in frame.code or frame.file.endswith("_functional_collectives.py")
        for frame in op.frames
    )
