"""Reductions over raw bytes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from .operations import Reduction

_COMBINE = {
    "sum": np.add,
    "avg": np.add,
    "premul_sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
OPS = frozenset(_COMBINE)
DTYPES = frozenset(
    ("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
)


def reduce(inputs: Sequence[bytes], how: Reduction) -> bytes:
    """Combine inputs of one length in rank order, reading them all as `how.dtype`."""
    with np.errstate(all="ignore"):
        arrays = [_decode(data, how.dtype) for data in inputs]
        dtype = arrays[0].dtype
        if how.op == "premul_sum":
            arrays = [array * how.factor for array in arrays]
        result = functools.reduce(_COMBINE[how.op], arrays)
        if how.op == "avg":
            result = result / len(arrays)
        return _encode(result.astype(dtype, copy=False), how.dtype)


def _decode(data: bytes, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":  # NumPy lacks it; it is the upper half of a float32
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype)


def _encode(array: np.ndarray, dtype: str) -> bytes:
    if dtype != "bfloat16":
        return array.tobytes()
    bits = array.view(np.uint32)
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, to_nearest_even).astype(np.uint16).tobytes()
