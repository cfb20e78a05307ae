"""Hashes sets of copies, and then what the optimizer is about to update them with."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...model import copy_kinds
from ...model.lanes import LaneKey
from ..async_ops.buffers import has_memory
from ..fingerprints.measure import Measurement, unobserved
from ..groups.registry import GroupInfo
from ..session import session
from ..subjects.models import plain_name
from ..training.steps import progress
from ..writer import stacks
from . import events
from .copies import Copies, Named, local_values
from .names import name_of

_TENSORS_PER_CHECK = 1024  # half of the pinned cells; a larger set is checked in turns
_SAMPLE = 256  # elements of each gradient, which show a difference in scaling or reduction
_LAYOUTS = 4096
_GROUPS_OF_SETTINGS = 16
_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")

_seen: Counter[str] = Counter()  # tells apart the sets that look alike, such as twin models


def forget() -> None:
    _seen.clear()


class Checked(NamedTuple):
    """A set of copies whose next update is to be recorded."""

    key: str
    number: int
    step: int
    places: dict[int, int]  # by the id of a parameter, or of the copy that the optimizer holds
    optimizers: set[int]  # the ids of those that have stepped since


class Checker:
    """Checks the copies of one model or optimizer."""

    def __init__(self) -> None:
        self.latest: list[Checked] = []
        self._keys: dict[str, str] = {}
        self._turns: Counter[str] = Counter()
        self._trained: set[str] = set()

    @property
    def has_checked(self) -> bool:
        return bool(self._keys)

    def trained(self, module: Any) -> Named:
        """Return the parameters that have ever needed a gradient, since a GAN freezes in turns."""
        named = list(module.named_parameters())
        self._trained.update(name for name, each in named if each.requires_grad)
        return [
            (name_of(each) or name if name.isdecimal() else plain_name(name), each)
            for name, each in named
            if name in self._trained
        ]

    def check(self, found: Iterable[Copies], number: int, **facts: Any) -> None:
        sets: dict[tuple[str, GroupInfo], Named] = {}
        for kind, group, parameters in found:
            if info := events.comparable(group):
                readable = [pair for pair in parameters if _is_readable(local_values(pair[1]))]
                sets.setdefault((kind, info), []).extend(readable)
        hashes: dict[int, Measurement] = {}
        for (kind, info), parameters in sets.items():
            key, parameters = self._next_part(f"{info.key} {kind}", parameters)
            if not key:
                continue
            for _, each in parameters:
                if id(each) not in hashes:
                    hashes[id(each)] = Measurement([local_values(each)])
            events.put(
                "weights",
                {"stack": stacks.here()},
                key=key,
                group=info.key,
                kind=kind,
                number=number,
                names=[name for name, _ in parameters],
                values=[hashes[id(each)] for _, each in parameters],
                **{"calls": calls_in(info, parameters[0][1].device.type), **facts},
            )
            places = _places(kind, parameters)
            self.latest.append(Checked(key, number, progress.step, places, set()))

    def _next_part(self, prefix: str, parameters: Named) -> tuple[str, Named]:
        if not parameters:
            return "", []
        shapes = [(local_values(each).shape, each.dtype) for _, each in parameters]
        layout = f"{prefix} {zlib.crc32(repr(shapes).encode()):08x}"
        if layout not in self._keys:
            if len(_seen) >= _LAYOUTS and layout not in _seen:
                return "", []
            self._keys[layout] = f"{layout} {_seen[layout]}"
            _seen[layout] += 1
        part = self._turns[layout] % -(-len(parameters) // _TENSORS_PER_CHECK)
        self._turns[layout] += 1
        start = part * _TENSORS_PER_CHECK
        return f"{self._keys[layout]}.{part}", parameters[start : start + _TENSORS_PER_CHECK]


def calls_in(info: GroupInfo, device: str) -> int:
    return session.journal.count_in(LaneKey(info.key_on(device))) if session.journal else 0


def _is_readable(tensor: Any) -> bool:
    """FSDP and offloading free a parameter's memory and keep its shape."""
    if not has_memory(tensor) or tensor.is_meta:
        return False
    return bool(tensor.untyped_storage().nbytes() >= tensor.numel() * tensor.element_size())


def _places(kind: str, parameters: Named) -> dict[int, int]:
    places = {}
    for place, (_, each) in enumerate(parameters):
        places[id(each)] = place
        # Megatron steps a float32 copy, of which each data-parallel rank may own a part.
        is_part = getattr(each, "main_param_sharded", False) and kind == copy_kinds.DATA_PARALLEL
        if getattr(each, "main_param", None) is not None and not is_part:
            places[id(each.main_param)] = place
    return places


def record_update(checked: Checked, optimizer: Any, loss_scale: Any, is_due: bool = True) -> None:
    """Unless the update `is_due`, the gradients are left over from anything and are not read."""
    if id(optimizer) in checked.optimizers:
        return
    checked.optimizers.add(id(optimizer))
    groups = [
        (group, held)
        for group in getattr(optimizer, "param_groups", ())
        if (held := [each for each in group["params"] if id(each) in checked.places])
    ]
    if not groups:
        return
    held = [each for _, some in groups for each in some]
    settings = {"loss scale": [_setting(loss_scale)]} if loss_scale is not None else {}
    for name in _SETTINGS:
        values = [group[name] for group, _ in groups[:_GROUPS_OF_SETTINGS] if name in group]
        flat = [one for each in values for one in (each if isinstance(each, tuple) else [each])]
        settings[name] = list(map(_setting, flat))
    state = getattr(optimizer, "state", {})
    first_state = state.get(held[0], {}) if isinstance(state, dict) else {}
    events.put(
        "update",
        {"stack": stacks.here()},
        key=checked.key,
        number=checked.number,
        optimizer=f"{type(optimizer).__name__} {checked.places[id(held[0])]} {len(held)}",
        settings=settings,
        gradients=_sampled([_reduced_gradient(each) for each in held]) if is_due else None,
        state=_sampled([first_state[name] for name in sorted(first_state, key=str)]),
    )


def _setting(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Measurement([value])  # its norm is its value
    return float(value) if isinstance(value, (int, float)) else None


def _reduced_gradient(parameter: Any) -> Any:
    """A DTensor's gradient may be partial, and is then reduced within the optimizer's step."""
    gradient = parameter.grad
    is_alike = getattr(gradient, "placements", None) == getattr(parameter, "placements", None)
    return gradient if is_alike else None


def _sampled(values: list[Any]) -> Measurement:
    tensors = [each for each in map(local_values, values) if _is_readable(each)]
    with unobserved():
        by_type: dict[object, list[Any]] = {}
        for each in tensors:
            sample = each.detach().reshape(-1)[:_SAMPLE]
            by_type.setdefault((each.device, each.dtype), []).append(sample)
        return Measurement([torch.cat(samples) for samples in by_type.values()])
