"""What is known of a tensor's memory. Marks are kept on the storage, so that views share them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import options

HOST = -1  # a place, like a GPU's index

_WRAPPERS = [
    torch._C._parse_dispatch_key(name)
    for name in ("Python", "FuncTorchBatched", "FuncTorchGradWrapper", "Functionalize")
]

storage_of = torch._C.TensorBase.untyped_storage
_bytes_of = torch._C.TensorBase.nbytes.__get__
_dtype_of = torch._C.TensorBase.dtype.__get__


def _limit(dtype: Any) -> int:
    """Token ids, counts and pickles decide what the job does next, so they stay real for longer."""
    factor = (
        1 if dtype.is_floating_point or dtype.is_complex else 32 if dtype is torch.bool else 256
    )
    return options.current().real_bytes * factor


LIMITS = {each: _limit(each) for each in vars(torch).values() if isinstance(each, torch.dtype)}

# Defaults on the class, so that reading a mark gives no storage a dictionary of its own.
UntypedStorage.commsan_made_up = False
UntypedStorage.commsan_place = None


def is_large(tensor: Tensor) -> bool:
    """Tell whether a tensor is too large to be computed or sent."""
    return bool(_bytes_of(tensor) > LIMITS[_dtype_of(tensor)])


def is_hollow(tensor: Tensor) -> bool:
    """Tell whether a tensor, however small, lies in memory that must stay untouched."""
    storage = storage_of(tensor)
    return bool(storage.commsan_made_up and storage.nbytes() > LIMITS[_dtype_of(tensor)])


def is_made_up(tensor: Tensor) -> bool:
    return bool(storage_of(tensor).commsan_made_up)


def mark_made_up(storage: UntypedStorage) -> None:
    storage.commsan_made_up = True


def mark_real(storage: UntypedStorage) -> None:
    if storage.commsan_made_up:
        storage.commsan_made_up = False


def has_memory(tensor: Tensor) -> bool:
    """Tell a dense CPU tensor from a meta or sparse one, and from a wrapper such as DTensor."""
    keys = torch._C._dispatch_keys(tensor)
    return bool(keys.has(torch.DispatchKey.CPU)) and not any(map(keys.has, _WRAPPERS))


def place_of(tensor: Tensor) -> int | None:
    """Return HOST, a GPU's index, or None. A tensor in no known place passes for a GPU's."""
    with torch._C.DisableTorchFunction():
        place: int | None = storage_of(tensor).commsan_place if has_memory(tensor) else None
    return place


def set_place(tensor: Tensor, place: int | None) -> None:
    if place_of(tensor) != place and has_memory(tensor):
        storage_of(tensor).commsan_place = place


def is_on_host(tensor: Tensor) -> bool:
    """Tell whether the job would certainly have this tensor in the host's memory."""
    return place_of(tensor) == HOST
