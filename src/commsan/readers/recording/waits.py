"""When a rank was blocked in a call, by its records."""

from commsan.recorder import format


def wait_began(waited: int, issued: int, ended: int) -> int:
    """`waited` is as a DONE record has it."""
    return max(ended - (waited - 1) * 1000, issued) if waited else issued


class UnseenWaits:
    """DDP waits in C++: for its buffers as it sends them, and for its buckets after the last one.

    A communication hook's futures are waited for in the same place.
    """

    def __init__(self) -> None:
        self.is_pending = False  # such a call has been issued, and has not ended
        self.has_future = False
        self.is_misplaced = False  # a future was made outside a pass, so its wait looks like work

    def add_future(self) -> None:
        self.is_pending = self.has_future = True

    def end(self, kind: int) -> bool:
        """Take a record of the time, and tell whether the rank has waited since its last call."""
        has_waited = self.is_pending and kind != format.STEP_ENDED
        self.has_future &= not has_waited
        self.drop()
        return has_waited

    def drop(self) -> None:
        """What is pending as a step ends or a backward pass begins was waited for elsewhere."""
        self.is_misplaced |= self.has_future
        self.is_pending = self.has_future = False
