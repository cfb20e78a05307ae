"""Follows the ring in which the NCCL plugin times one process's kernels."""

import contextlib
from pathlib import Path

from commsan.model.recording import KernelTimes
from commsan.readers.recording import stored
from commsan.readers.recording.device_kernels import KernelDecoder
from commsan.readers.recording.device_pace import DevicePace
from commsan.readers.recording.ring import RingReader
from commsan.supervisor.ranks.rank_reader import Piece, RankReader, drain_ring


class KernelReader:
    """Nothing that goes wrong here touches the recording of the calls."""

    def __init__(self, path: Path) -> None:
        self._name = f"{path.stem}-kernels"
        self._ring: RingReader | None = None
        self._decoder = KernelDecoder()
        self._pace: DevicePace | None = None
        self._count = 0
        with contextlib.suppress(OSError, ValueError):
            self._ring = RingReader(path)

    def has_unread(self, slots: int) -> bool:
        return self._ring is not None and self._ring.has_unread(slots)

    def drain(self, is_over: bool) -> list[Piece]:
        pieces = []
        if self._ring:
            try:
                pieces = drain_ring(self._ring, self._name, self, is_over)
            except stored.DAMAGE:
                is_over, self._pace = True, None
        if is_over:
            self._close()
        return pieces

    def feed(self, first_slot: int, data: bytes) -> list[int]:
        return self._decoder.feed(first_slot, data)

    def note_loss(self, slots: int) -> None:
        """The time in the lost kernels would look like work."""
        self._decoder, self._pace = KernelDecoder(), None

    def time_steps(self, host: RankReader) -> None:
        kernels, self._pace = self._decoder.kernels, self._pace or DevicePace(host.history.pace)
        if self._pace.host is not host.history.pace:
            self._pace.follow(host.history.pace)
        # A step may have ended since the host's ring was read.
        while kernels and (host.is_closed or kernels[0].launched <= host.read_at):
            self._pace.take(kernels.popleft())
            self._count += 1

    def summary(self, clock_offset_ns: int) -> KernelTimes:
        pace = self._pace.summary(clock_offset_ns) if self._pace else None
        return KernelTimes(
            recording=self._name, clock_offset_ns=clock_offset_ns, count=self._count, pace=pace
        )

    def _close(self) -> None:
        if self._ring:
            self._ring.close()
            with contextlib.suppress(OSError):
                self._ring.path.unlink()
        self._ring = None
