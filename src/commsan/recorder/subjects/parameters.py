"""Recognises a tensor as a parameter of a known model, or as the gradient of one."""

from __future__ import annotations

from typing import Any

import torch

from ..writer.journal import Subject
from . import models
from .serving import hash_of, new_subject

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SLOTS_PER_LOOKUP, _SCANS_AT_ONCE = 4, 8


class _Index:
    """The addresses of the parameters of one shape, and of their gradients.

    Gradients move in every step. Each lookup pays for a few slots of the next scan, so that a
    model with thousands of like parameters costs no more for each call than a small one.
    """

    def __init__(self, slots: list[models.Slot]) -> None:
        self.slots = slots
        self._credit = self._most_credit = _SCANS_AT_ONCE * len(slots)
        self._known: dict[int, tuple[models.Slot, bool] | None] = {}

    def find(self, address: int) -> tuple[models.Slot, bool] | None:
        """Return the slot, and whether the address is that of its gradient."""
        self._credit = min(self._credit + _SLOTS_PER_LOOKUP, self._most_credit)
        found = self._known.get(address)
        if found and _addresses(found[0].parameter())[found[1]] == address:
            return found
        if self._credit < len(self.slots):
            return None
        self._credit -= len(self.slots)
        self._scan()
        return self._known.get(address)

    def _scan(self) -> None:
        """Tied weights go by their first name, and memory that others share by none."""
        known: dict[int, tuple[models.Slot, bool] | None] = {}
        seen = set()
        for slot in sorted(self.slots, key=lambda slot: slot.name):
            if id(parameter := slot.parameter()) not in seen:
                seen.add(id(parameter))
                for address, is_gradient in zip(_addresses(parameter), (False, True), strict=True):
                    known[address] = None if address in known else (slot, is_gradient)
        self._known = known


_indexes: dict[tuple[int, ...], _Index] = {}


def subject_of(tensor: Any, kind: str, shape: Any = None) -> Subject | None:
    """`kind` is that of the subject's identity, if it is compared. A shard needs its `shape`."""
    if not (address := _address(tensor)):  # first, since a fake tensor's shape may have no hash
        return None
    shape = shape or tensor.shape
    if not (slots := models.slots_of_shape(shape)):
        return None
    index = _indexes.get(shape)
    if index is None or index.slots is not slots:
        index = _indexes[shape] = _Index(slots)
    found = index.find(address)
    if found is None:
        return None
    slot, is_gradient = found
    if (subject := slot.subjects.get((kind, is_gradient))) is None:
        name = slot.name + ".grad" * is_gradient
        identity = {"kind": kind, "key": hash_of(name), "scope": slot.place.scope} if kind else {}
        subject = slot.subjects[kind, is_gradient] = new_subject(name, **identity)
    return subject


def _addresses(parameter: Any) -> tuple[int, int]:
    if parameter is None:
        return 0, 0
    with torch._C.DisableTorchFunction():
        return _address(parameter), _address(parameter.grad) if parameter.is_leaf else 0


def _address(tensor: Any) -> int:
    """`.data`, `detach()` and a state dict make other tensors with the same memory."""
    if type(tensor).__name__ == "DTensor":
        tensor = tensor._local_tensor
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
        return 0
    try:
        return int(tensor.data_ptr())
    except RuntimeError:  # it has no storage, as under torch.func
        return 0
