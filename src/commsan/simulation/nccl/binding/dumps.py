"""Flight Recorder's dump functions, as a CUDA build of each generation's torch has them."""

from __future__ import annotations

import json
import pickle
from typing import Any

from torch._C import _distributed_c10d as native

from ..model.flight_recorder import FlightRecorder
from .host import host

_gloo_pickle: Any = getattr(native, "_dump_fr_trace", None)
_gloo_json: Any = getattr(native, "_dump_fr_trace_json", None)
Flag = bool | None


def install() -> None:
    native._dump_nccl_trace, native._dump_nccl_trace_json = _dump_nccl_trace, _dump_nccl_trace_json
    if host.generation.uses_hook:  # until then these took no `backend`
        native._dump_fr_trace, native._dump_fr_trace_json = _dump_fr_trace, _dump_fr_trace_json


def _dump(backend: str, as_json: bool, entries: Flag, frames: Flag, only_active: Flag) -> bytes:
    """Each backend has a recorder of its own, and an unused one is empty."""
    choices = as_json, entries is not False, frames is not False, bool(only_active)
    if host.client and backend == host.generation.name:
        document = host.ask("dump", *choices)
    else:
        document = FlightRecorder(0).dump(*choices)
    if as_json:
        return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
    return pickle.dumps(document, protocol=2)


def _dump_nccl_trace(
    includeCollectives: Flag = None, includeStackTraces: Flag = None, onlyActive: Flag = None
) -> bytes:
    return _dump("nccl", False, includeCollectives, includeStackTraces, onlyActive)


def _dump_nccl_trace_json(includeCollectives: Flag = None, onlyActive: Flag = None) -> bytes:
    return _dump("nccl", True, includeCollectives, False, onlyActive)


def _dump_fr_trace(
    includeCollectives: Flag = None,
    includeStackTraces: Flag = None,
    onlyActive: Flag = None,
    backend: str = "gloo",
) -> bytes:
    if backend == "gloo":
        return bytes(_gloo_pickle(includeCollectives, includeStackTraces, onlyActive))
    return _dump(backend, False, includeCollectives, includeStackTraces, onlyActive)


def _dump_fr_trace_json(
    includeCollectives: Flag = None, onlyActive: Flag = None, backend: str = "gloo"
) -> bytes:
    if backend == "gloo":
        return bytes(_gloo_json(includeCollectives, onlyActive))
    return _dump(backend, True, includeCollectives, False, onlyActive)
