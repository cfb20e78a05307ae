"""Connects the simulation to the recorder, in a process that has both."""

from __future__ import annotations

from ...recorder.training import hooks
from ...recorder.writer import exceptions
from ..tensors import reads
from . import caught, kills, made_up, origins


def install() -> None:
    caught.install()
    kills.install()
    reads.listeners.append(made_up.on_read)
    hooks.on_new_world.append(made_up.write_all)
    exceptions.origin_of = origins.origin_of
