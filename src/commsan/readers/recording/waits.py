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
        self.is_misplaced = False  # one has outlasted its pass, so its wait looks like work

    def end(self, kind: int) -> bool:
        """Take a record of the time, and tell whether the rank has waited since its last call."""
        was_pending, self.is_pending = self.is_pending, False
        self.is_misplaced |= was_pending and kind == format.STEP_ENDED
        return was_pending and kind != format.STEP_ENDED

    def begin_backward(self) -> None:
        self.is_misplaced |= self.is_pending
        self.is_pending = False
