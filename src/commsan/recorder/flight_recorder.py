"""Flight Recorder's settings, under their old and new names."""

from __future__ import annotations

import os
import re
import sys
import threading
import warnings
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

# The name that torch prefers comes first.
VARIABLES = {
    "dump_path": ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"),
    "trace_buffer_size": ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"),
    "dump_on_timeout": ("TORCH_NCCL_DUMP_ON_TIMEOUT",),
    "include_stack_trace": ("TORCH_INCLUDE_STACK_TRACE",),
    "include_only_active": ("TORCH_INCLUDE_ONLY_ACTIVE",),
    "extra_dump_on_exec": ("TORCH_NCCL_EXTRA_DUMP_ON_EXEC",),
}
_FOLDER_DEADLINE_S = 2
# extra_dump_on_exec has no default of ours: with it, one rank's exit or one aborted group makes
# the watchdog of every other rank dump and then end its process.
_DEFAULTS = {
    "trace_buffer_size": "2000",
    "dump_on_timeout": "1",
    "include_stack_trace": "1",
    "include_only_active": "0",
}
# From this release torch reads the new names, and warns of the old ones.
_RENAMED_IN = (2, 8)


@dataclass(frozen=True)
class FlightRecorderConfig:
    """What Flight Recorder keeps, and where it dumps it. A setting left at None takes its default.

    The defaults give dumps that can be diagnosed: 2,000 entries with stacks, completed ones
    included, written on a timeout. `dump_path` is a folder, or else a prefix to which
    each rank adds its number.
    """

    dump_path: str | os.PathLike[str] | None = None
    trace_buffer_size: int | None = None
    dump_on_timeout: bool | None = None
    include_stack_trace: bool | None = None
    include_only_active: bool | None = None
    extra_dump_on_exec: bool | None = None

    def __post_init__(self) -> None:
        if self.trace_buffer_size is not None and self.trace_buffer_size < 0:
            raise ValueError(f"trace_buffer_size is {self.trace_buffer_size}; it must be 0 or more")

    def apply(self) -> dict[str, str]:
        """Set the variables, before `init_process_group`, and return those in force.

        A variable that is already set wins, with a warning. With no path here or in the
        environment, nothing is set.
        """
        if self.dump_path is None and not dump_prefix():
            warnings.warn("Flight Recorder is left as it is: no dump path is set", stacklevel=2)
            return {}
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            warnings.warn("Flight Recorder read its settings at init_process_group", stacklevel=2)
        for conflict in export_choices(self, os.environ):
            warnings.warn(conflict, stacklevel=2)
        fill_defaults(os.environ, "")
        settings = in_force(os.environ)
        if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
            print(f"commsan: {describe(settings)}", file=sys.stderr)
        return settings


def export_choices(config: FlightRecorderConfig, environ: MutableMapping[str, str]) -> list[str]:
    """Set what was chosen, and return a warning for each choice that the environment overrides."""
    conflicts = []
    for field, names in VARIABLES.items():
        chosen = getattr(config, field)
        if chosen is None:
            continue
        value = _as_prefix(chosen) if field == "dump_path" else str(int(chosen))
        winner = next((name for name in names if name in environ), None)
        if winner and environ[winner] != value:
            conflicts.append(f"{winner}={environ[winner]} is already set, so {field} is ignored")
        environ.setdefault(names[0], environ[winner] if winner else value)
    return conflicts


def fill_defaults(environ: MutableMapping[str, str], default_prefix: str) -> None:
    """Set each unset variable to the value of its alias or to its default; make the folder."""
    for field, names in VARIABLES.items():
        value = next((environ[n] for n in names if n in environ), _DEFAULTS.get(field))
        if field == "dump_path" and value is None:
            value = default_prefix or None
        if value is not None:
            for name in names if _reads_old_names() else names[:1]:
                environ.setdefault(name, value)
    # In a thread, so that a shared disk that hangs does not hang the job.
    folder = os.path.dirname(dump_prefix(environ))
    maker = threading.Thread(target=_make_folder, args=[folder], daemon=True)
    maker.start()
    maker.join(_FOLDER_DEADLINE_S)


def _reads_old_names() -> bool:
    from importlib import metadata  # slow to import, and the job's start would wait for that

    try:
        version = getattr(sys.modules.get("torch"), "__version__", "") or metadata.version("torch")
    except metadata.PackageNotFoundError:
        return True
    return release_of(version) < _RENAMED_IN


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _make_folder(folder: str) -> None:
    try:
        os.makedirs(folder or ".", exist_ok=True)
    except OSError as error:
        print(f"commsan: no Flight Recorder dumps in {folder}: {error.strerror}", file=sys.stderr)


def dump_prefix(environ: Mapping[str, str] = os.environ) -> str:
    return next((environ[name] for name in VARIABLES["dump_path"] if name in environ), "")


def in_force(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for pair in VARIABLES.values() for name in pair if name in environ}


def describe(environ: Mapping[str, str]) -> str:
    values = (f"{f}={environ[names[0]]}" for f, names in VARIABLES.items() if names[0] in environ)
    return f"Flight Recorder: {' '.join(values)}"


def _as_prefix(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    if text.endswith(os.sep) or os.path.isdir(text):
        text = os.path.join(text, "rank_")
    return os.path.abspath(text)
