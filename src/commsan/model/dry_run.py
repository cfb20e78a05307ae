"""What a dry run covered, and what cut it short. These are stored, so fields are only added."""

from typing import Literal

from msgspec import Struct

from commsan.model.finding import Gap, Site
from commsan.model.frames import Frame

# "failed" is the command's own failure, and "stopped" means that commsan ended it for an error.
DryRunEnding = Literal["running", "finished", "step-limit", "failed", "stopped", "cut-short"]


class DryRun(Struct, frozen=True, kw_only=True):
    """What a dry run's verdict rests on. Field names are the published JSON."""

    ending: DryRunEnding
    size: int = 0  # the ranks that the job has
    ranks: int = 0  # those that were recorded
    steps: int = 0  # that every rank with an optimizer finished
    calls: int = 0  # of all ranks together, in groups of more than one
    gap: Gap | None = None  # why the run is incomplete; it leads the report's gaps
    sites: tuple[Site, ...] = ()  # where the job was when it met that gap
    branches: tuple[Site, ...] = ()  # the lines that branched on made-up values

    @property
    def is_incomplete(self) -> bool:
        return self.gap is not None or self.ending in ("failed", "stopped")


class Cut(Struct, frozen=True, kw_only=True):
    """A reason, which is not the job's fault, why a dry run cannot go on."""

    gap: Gap
    ranks: tuple[int, ...] = ()  # those whose failure or end it explains
    frames: tuple[Frame, ...] = ()


class DryRunState(Struct, frozen=True, kw_only=True):
    """What only the supervisor of a dry run knows."""

    step_limit: int | None = None
    has_reached_limit: bool = False
    are_devices_stuck: bool = False
    self_killed: tuple[int, ...] = ()  # the ids of processes that sent themselves SIGKILL
    cuts: tuple[Cut, ...] = ()
