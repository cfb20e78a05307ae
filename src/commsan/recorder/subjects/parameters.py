"""Recognises a tensor as a parameter of a known model, or as the gradient of one."""

from __future__ import annotations

from typing import Any

import torch

from ..writer.journal import Subject
from . import models
from .serving import hash_of, new_subject

_SUBJECTS_KEPT = 16384
_PLAIN = (torch.Tensor, torch.nn.Parameter)

_subjects: dict[tuple[str, int, str], Subject] = {}


def subject_of(tensor: Any, kind: str) -> Subject | None:
    """`kind` is that of the subject's identity. Without one, it is not compared."""
    slots = models.slots_of_shape(tensor.shape)
    if not slots or not (address := _address(tensor)):
        return None
    # A loop over the parameters finds each one at the front.
    for _ in range(len(slots)):
        slots.rotate(-1)
        reference, attribute = slots[-1]
        module = reference()
        parameter = None if module is None else module._parameters.get(attribute)
        if parameter is None:
            continue
        if _address(parameter) == address:
            return _subject(module, attribute, kind)
        if parameter.is_leaf and _address(parameter.grad) == address:
            return _subject(module, f"{attribute}.grad", kind)
    return None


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


def _subject(module: Any, attribute: str, kind: str) -> Subject | None:
    place = models.place_of(module)
    if place is None:
        return None
    name = f"{place.name}.{attribute}".lstrip(".")
    key = name, place.scope, kind
    subject = _subjects.get(key)
    if subject is None:
        if len(_subjects) >= _SUBJECTS_KEPT:
            _subjects.clear()
        identity = {"kind": kind, "key": hash_of(name), "scope": place.scope} if kind else {}
        subject = _subjects[key] = new_subject(name, **identity)
    return subject
