"""What the sampler and the exit hooks leave to the parts of the recorder that need torch."""

from __future__ import annotations

from types import CodeType

from .writer.journal import Journal


class Upkeep:
    """Without torch there is nothing to do. `torch_upkeep` has the class that replaces this one."""

    def on_tick(self, journal: Journal) -> None:
        """The sampler has woken."""

    def device_state(self, position: int) -> tuple[list[str], int | None]:
        """Return the busy groups and the reserved bytes of a rank that is quiet at `position`."""
        return [], None

    def on_dump_request(self, is_stopping: bool) -> None:
        """The supervisor has asked for a Flight Recorder dump."""

    def on_logged(self, error: BaseException, catcher: CodeType) -> None:
        """The job has caught an exception, and prints it."""

    def on_exit(self) -> None:
        """The process is ending. The sampler still runs, and there may be no journal."""

    def write_last_records(self, journal: Journal) -> None:
        """The sampler has stopped."""


current = Upkeep()
