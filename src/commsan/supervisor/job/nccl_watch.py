"""Notices a job that uses NCCL without our plugin, and says why as a gap.

Loading libnccl proves nothing, as every CUDA build of torch does that. But each communicator maps a
segment in /dev/shm for its proxy, just after NCCL has loaded its plugin.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from commsan.model.finding import Gap
from commsan.model.recording import RankSummary
from commsan.recorder import format
from commsan.recorder.nccl import library, other_plugins
from commsan.recorder.nccl.setup import OLD_NCCL_SUFFIX, OTHER_PLUGIN_SUFFIX, PluginSetup

_SOONEST_S, _LATEST_S = 1.0, 30.0
_AGE_PER_PAUSE = 4  # communicators are mostly made as a job starts
_PAUSE_PER_LOOK = 100
_SEGMENT = " /dev/shm/nccl-"
_PROFILER = re.compile(r"(?m) (/.*/libnccl-profiler[^/]*\.so[.\d]*)$")

_OFF = ("--nccl-plugin is off", "")
_TOO_OLD = ("its release is older than 2.27", "A newer NCCL reports them, as in torch 2.8.")
_NOT_LOADED = (
    "it did not load commsan's plugin",
    "That needs NCCL 2.27.5, no other profiler, and a job that only adds to LD_LIBRARY_PATH.",
)
_HOW_TO_BUILD = "`commsan build` puts it in COMMSAN_CACHE ahead, wherever there is a C compiler."
_HOW_TO_GET_OURS = "NCCL takes one profiler plugin. Run without that one to get commsan's."


class NcclWatch:
    """Watches the spool, the ranks' summaries and, seldom, the processes of the job."""

    def __init__(
        self, setup: PluginSetup, spool: Path, processes: Callable[[], list[psutil.Process]]
    ) -> None:
        self._setup, self._spool, self._processes = setup, spool, processes
        self._began = time.monotonic()
        self._due = self._began + _SOONEST_S
        self._suffixes: set[str] = set()  # of all the files that have been in the spool
        self._has_user_without_plugin = False
        self._other_plugin = setup.other_plugin

    def gap(self, ranks: Sequence[RankSummary], now: float) -> Gap | None:
        with contextlib.suppress(OSError):
            self._suffixes.update(os.path.splitext(name)[1] for name in os.listdir(self._spool))
        if OTHER_PLUGIN_SUFFIX in self._suffixes and not self._has_user_without_plugin:
            self._read_note()
        is_too_old = OLD_NCCL_SUFFIX in self._suffixes
        if format.NCCL_SUFFIX in self._suffixes and not is_too_old:
            return None
        is_torchs = any(map(_has_group_on_nccl, ranks))
        if is_torchs and self._setup.mode == "off":
            return None
        if not is_too_old and not self._has_user_without_plugin and now >= self._due:
            self._look(ranks, now)
        cause = _TOO_OLD if is_too_old else self._known_cause(ranks)
        # Without a cause, torch's call may just be waiting for the communicator to be made.
        has_calls = any("nccl" in lane.backend for rank in ranks for lane in rank.lanes)
        if not (is_too_old or self._has_user_without_plugin or (cause and has_calls)):
            return None
        reason, remedy = cause or _NOT_LOADED
        if is_torchs:
            summary = f"torch's calls to NCCL were seen, but direct ones would not be: {reason}"
        else:
            summary = f"the job calls NCCL directly, which is not checked: {reason}"
        return Gap(summary=summary, remedy=remedy)

    def _known_cause(self, ranks: Sequence[RankSummary]) -> tuple[str, str] | None:
        if self._setup.mode == "off":
            return _OFF
        by_ranks = (other_plugins.named_in(rank.variables) for rank in ranks)
        if other := self._other_plugin or next(filter(None, by_ranks), ""):
            return other, _HOW_TO_GET_OURS
        if problem := self._setup.build_problem:
            return f"commsan's plugin could not be built ({problem})", _HOW_TO_BUILD
        return None

    def _read_note(self) -> None:
        for note in self._spool.glob(f"*{OTHER_PLUGIN_SUFFIX}"):
            with contextlib.suppress(OSError):
                if path := os.fsdecode(note.read_bytes()):
                    self._other_plugin = other_plugins.found_by_default(path)
                    self._has_user_without_plugin = True

    def _look(self, ranks: Sequence[RankSummary], now: float) -> None:
        began = time.thread_time()
        pids = {process.pid for process in self._processes()}
        for pid in {*pids, *(rank.pid for rank in ranks if not rank.ending)}:
            with contextlib.suppress(OSError, psutil.Error):
                self._look_at(pid)
        pause = min(max((now - self._began) / _AGE_PER_PAUSE, _SOONEST_S), _LATEST_S)
        self._due = now + max(pause, (time.thread_time() - began) * _PAUSE_PER_LOOK)

    def _look_at(self, pid: int) -> None:
        maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
        if _SEGMENT not in maps:
            return
        profilers = set(_PROFILER.findall(maps))
        theirs = sorted(path for path in profilers if not library.is_ours(path))
        other = other_plugins.named_in(psutil.Process(pid).environ())
        other = other or "".join(map(other_plugins.found_by_default, theirs[:1]))
        # Where ours is loaded, it has left a note, or writes into the spool of another run.
        self._has_user_without_plugin |= bool(other or not profilers)
        self._other_plugin = self._other_plugin or other


def _has_group_on_nccl(rank: RankSummary) -> bool:
    return any("nccl" in backend for group in rank.groups for backend in group.backends.values())
