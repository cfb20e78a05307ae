"""The work that the sampler and the exit hooks do only in a process that has imported torch."""

from __future__ import annotations

from types import CodeType

from .async_ops import protect, tracking
from .comparing import lifecycle as comparing
from .fingerprints import operations as fingerprints
from .native import loading
from .sampling import device
from .session import contained, session
from .upkeep import Upkeep
from .writer.journal import Journal


class TorchUpkeep(Upkeep):
    def on_tick(self, journal: Journal) -> None:
        loading.poll()
        fingerprints.flush(journal, final=False)
        comparing.flush(final=False)

    def device_state(self, position: int) -> tuple[list[str], int | None]:
        return device.busy_groups(position) or [], device.reserved_bytes()

    def on_dump_request(self, is_stopping: bool) -> None:
        device.dump_flight_recorder(is_stopping)

    def on_logged(self, error: BaseException, catcher: CodeType) -> None:
        tracking.note_logged(error, catcher)

    def on_exit(self) -> None:
        tracking.at_exit()
        _finish_sends()

    def write_last_records(self, journal: Journal) -> None:
        fingerprints.flush(journal, final=True)
        comparing.flush(final=True)


@contained(None)
def _finish_sends() -> None:
    if session.journal:
        protect.flush()
