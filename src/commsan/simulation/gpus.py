"""The GPUs that this process believes it has, and which of them it uses."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from torch import Tensor

from . import options
from .errors import as_on_gpu
from .tensors import marks


class _State:
    selected: int | None = None  # by set_device()
    latest = 0  # where the job last put a tensor

    def __init__(self) -> None:
        self.used: set[int] = set()


_state = _State()


def count() -> int:
    if (visible := _visible()) is not None:
        return len(visible)
    return options.gpus_on_node()


def current() -> int:
    return _state.selected or 0


def select(index: int) -> None:
    check(index)
    _state.selected = index


@contextlib.contextmanager
def selecting(index: int | None) -> Iterator[None]:
    outer = _state.selected
    if index is not None and index >= 0:
        select(index)
    try:
        yield
    finally:
        _state.selected = outer


def is_in_use() -> bool:
    return bool(_state.used) or _state.selected is not None


def use(index: int | None) -> int:
    """Note that a tensor is put on this GPU, or on the current one, and return its index."""
    index = current() if index is None else index
    if index not in _state.used:
        check(index)
        _state.used.add(index)
    _state.latest = index
    return index


def usual() -> int:
    """Return the GPU to name for a tensor whose own is not known."""
    if len(_state.used) == 1 or _state.selected is None:
        return _state.latest
    return _state.selected


def gpu_of(tensors: Iterable[Tensor]) -> tuple[int, str] | None:
    """Return the node and the GPU that hold these tensors, unless that is in doubt."""
    places = {marks.place_of(tensor) for tensor in tensors} - {None, marks.HOST}
    if not places:
        places = {*_state.used, _state.selected} - {None}
    index = places.pop() if len(places) == 1 else None
    return None if index is None else identity(index)


def identity(index: int) -> tuple[int, str]:
    """Return what is equal for two processes only if they use one GPU."""
    visible = _visible() or []
    name = visible[index] if index < len(visible) else str(index)
    return int(os.environ.get("GROUP_RANK") or 0), name


def _visible() -> list[str] | None:
    """An empty variable is how people hide a workstation's GPU, so it limits nothing here."""
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    return [name for name in names if name not in ("", "-1")] or None


def check(index: int) -> None:
    """A job may leave some of a node's GPUs without a process, so `count` can be too low."""
    is_known = _visible() is not None or options.current().gpus_per_node
    if index >= (count() if is_known else max(count(), options.USUAL_GPUS_PER_NODE)):
        raise as_on_gpu(RuntimeError("CUDA error: invalid device ordinal"))
