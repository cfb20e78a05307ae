"""Random numbers. A GPU has a generator of its own, so seeding it leaves the host's alone."""

from __future__ import annotations

import os
from typing import Any

import torch

from ..callers import is_called_by_job
from . import devices

Generator = torch.Generator  # the real class, which `install` hides from the job


class _State:
    is_seeded = False
    pid = 0


_generator, _state = Generator(), _State()


def of_gpu() -> Any:
    """Return the generator, which differs between forked ranks unless the job has seeded it."""
    if not _state.is_seeded and _state.pid != os.getpid():
        _state.pid = os.getpid()
        _generator.seed()
    return _generator


class _OnGpu(Generator):  # type: ignore[misc,valid-type]
    named: Any = None  # the device that the job gave

    @property
    def device(self) -> Any:
        return self.named if is_called_by_job() else super().device


def make_generator(device: Any = "cpu") -> Any:
    if not devices.is_gpu(device):
        return Generator(device)
    generator = _OnGpu()
    generator.named = devices.make_device(device)
    return generator


def manual_seed(seed: int) -> None:
    _state.is_seeded = True
    _generator.manual_seed(int(seed))


def set_state(state: Any, device: Any = None) -> None:
    """A state from a real checkpoint is of another size, and is passed over."""
    if state.numel() == _generator.get_state().numel():
        _state.is_seeded = True
        _generator.set_state(state)


class OfEachGpu:
    """`torch.cuda.default_generators`."""

    def __getitem__(self, index: int) -> Any:
        return of_gpu()

    def __iter__(self) -> Any:
        return iter([of_gpu()])
