"""Follows the ring that the NCCL plugin writes for one process."""

from collections.abc import Reversible

from msgspec.structs import replace

from commsan.model.finding import Gap
from commsan.model.recording import RankSummary
from commsan.readers.recording.nccl import NcclHistory, joined
from commsan.recorder import format
from commsan.supervisor.ranks.kernel_reader import KernelReader
from commsan.supervisor.ranks.rank_reader import Piece, RankReader


class NcclReader(RankReader):
    """It adds to the rank that the Python recorder follows, or else is a rank of its own."""

    history: NcclHistory
    _history_type = NcclHistory
    host: RankReader | None = None  # the newest of its process's own recordings
    _kernels: KernelReader | None = None

    @property
    def is_rank(self) -> bool:
        return self.facts.has_rank and self.host is None

    def shares_process_with(self, other: RankReader) -> bool:
        return (
            not self.history.is_extra
            and not isinstance(other, NcclReader)
            and other.facts.process.pid == self.facts.process.pid
            # An earlier process may have had the same id.
            and (not other.is_closed or other.read_at >= self.history.began_at)
        )

    def find_host(self, readers: Reversible[RankReader]) -> None:
        """`readers` are in the order of their making."""
        own = (each for each in reversed(readers) if self.shares_process_with(each))
        self.host = next((each for each in own if each.is_rank), self.host)
        if self.host:
            # The two were measured apart, and their difference would reorder the rank's calls.
            self.history.decoder.clock_offset_ns = self.host.history.decoder.clock_offset_ns

    def has_unread(self, slots: int) -> bool:
        return super().has_unread(slots) or bool(self._kernels and self._kernels.has_unread(slots))

    def drain(self, is_over: bool) -> list[Piece]:
        self.history.busy_bits = self._ring.busy_bits
        pieces = super().drain(is_over)
        if self.history.has_kernel_ring and not self._kernels:
            self._kernels = KernelReader(self._ring.path.with_suffix(format.KERNELS_SUFFIX))
        return [*pieces, *self._kernels.drain(is_over)] if self._kernels else pieces

    def time_steps(self) -> None:
        """Its last kernels may have been read before their steps' ends, so it may be closed."""
        if self._kernels:
            self._kernels.time_steps(self.host or self)

    def summary(self) -> RankSummary:
        summary = super().summary()
        if not summary.nccl or not self._kernels:
            return summary
        kernels = self._kernels.summary(self.history.decoder.clock_offset_ns)
        return replace(summary, nccl=replace(summary.nccl, kernels=kernels))

    def update_ending(self, is_over: bool, in_teardown: bool) -> None:
        # Only the first of a process's ranks can tell how it ended, and the others go with it.
        super().update_ending(is_over, in_teardown or self.history.is_extra)

    def added_to(self, host: RankReader) -> RankSummary:
        summary, own = host.summary(), self.summary()
        if own.broken:
            gap = Gap(summary=f"stopped recording direct calls to NCCL: {own.broken}")
            return replace(summary, gaps=(*summary.gaps, gap))
        return joined(summary, host.history, own, self.history)

    @property
    def _is_fresh(self) -> bool:
        return True  # the plugin has no thread, and so no heartbeat

    def _watch_process(self, is_over: bool) -> None:
        if is_over:
            return
        if self.is_rank and not self.is_active:
            self._is_stopped = self._stopped.stays_stopped(self.facts.process.pid, self.read_at)
        else:
            self._stopped.reset()
            self._is_stopped = False
