"""Names the cause, the rank, the source line and the fix when a distributed PyTorch job fails."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from commsan.api.build import build
    from commsan.api.check import check
    from commsan.api.compare import compare
    from commsan.api.diagnose import diagnose
    from commsan.api.dry_run import dry_run
    from commsan.api.probe import probe
    from commsan.api.run import run
    from commsan.api.snapshot import snapshot
    from commsan.api.status import status
    from commsan.api.trace import trace
    from commsan.model.errors import InputError
    from commsan.model.finding import Finding
    from commsan.model.report import Report
    from commsan.readers.report import load_report
    from commsan.recorder.attach import attach
    from commsan.recorder.flight_recorder import FlightRecorderConfig
    from commsan.render.formats import render_report
    from commsan.version import __version__ as __version__

__all__ = [
    "Finding",
    "FlightRecorderConfig",
    "InputError",
    "Report",
    "attach",
    "build",
    "check",
    "compare",
    "diagnose",
    "dry_run",
    "load_report",
    "probe",
    "render_report",
    "run",
    "snapshot",
    "status",
    "trace",
]

# Loaded on first use: a job that only calls attach() must not import our dependencies.
_MODULES = {
    "Finding": "model.finding",
    "FlightRecorderConfig": "recorder.flight_recorder",
    "InputError": "model.errors",
    "Report": "model.report",
    "__version__": "version",
    "attach": "recorder.attach",
    "build": "api.build",
    "check": "api.check",
    "compare": "api.compare",
    "diagnose": "api.diagnose",
    "dry_run": "api.dry_run",
    "load_report": "readers.report",
    "probe": "api.probe",
    "render_report": "render.formats",
    "run": "api.run",
    "snapshot": "api.snapshot",
    "status": "api.status",
    "trace": "api.trace",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'commsan' has no attribute {name!r}")
        return getattr(import_module(f"commsan.{_MODULES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
