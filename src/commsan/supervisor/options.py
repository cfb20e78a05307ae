"""What a user asked of one run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from commsan.model.finding import Gap
from commsan.model.recording import Limits
from commsan.model.suppression import Suppression
from commsan.recorder.nccl.setup import PluginSetup
from commsan.recorder.options import Recorder

if TYPE_CHECKING:
    from commsan.supervisor.dry_run.watch import DryRunWatch


@dataclass(frozen=True)
class RunOptions:
    out: Path
    run_id: str | None = None
    limits: Limits = field(default_factory=Limits)
    on_hang: Literal["stop", "report"] | None = None
    fingerprint: bool = False
    halt: bool = False
    on_finding: tuple[str, ...] = ()
    suppressions: tuple[Suppression, ...] = ()
    recorder: Recorder = "auto"
    nccl: PluginSetup = field(default_factory=PluginSetup)
    gaps: tuple[Gap, ...] = ()  # known before the job starts
    # Given the command, the job's environment to add to, and the spool, it returns what to start.
    prepare: Callable[[Sequence[str], dict[str, str], Path], Sequence[str]] | None = None
    dry_run: "DryRunWatch | None" = None

    @property
    def command(self) -> str:
        return "dry-run" if self.dry_run else "run"

    @property
    def erase(self) -> str:
        """What to print before a line, to remove a dry run's progress from the terminal."""
        return self.dry_run.progress.erasure if self.dry_run else ""
