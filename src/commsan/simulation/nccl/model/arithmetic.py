"""Reductions over raw bytes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .operations import Reduction

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "premul_sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
_FLOAT8_MANTISSAS = {"float8_e4m3fn": 3, "float8_e5m2": 2}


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


def _decode(data: bytes, dtype: str) -> np.ndarray[Any, Any]:
    if dtype == "bfloat16":  # NumPy lacks it; it is the upper half of a float32
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype in _FLOAT8_MANTISSAS:
        codes = np.frombuffer(data, np.uint8)
        values = _float8s(dtype)[codes & 0x7F]
        return np.asarray(np.where(codes & 0x80, -values, values))
    return np.frombuffer(data, dtype)


def _encode(array: np.ndarray[Any, Any], dtype: str) -> bytes:
    if dtype in _FLOAT8_MANTISSAS:
        return _encode_float8(array, dtype)
    if dtype != "bfloat16":
        return array.tobytes()
    bits = array.view(np.uint32)
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, to_nearest_even).astype(np.uint16).tobytes()


@functools.cache
def _float8s(dtype: str) -> np.ndarray[Any, Any]:
    """Return the values of the 128 codes without a sign."""
    bits = _FLOAT8_MANTISSAS[dtype]
    exponents, fractions = np.divmod(np.arange(128), 1 << bits)
    bias = (1 << (6 - bits)) - 1
    values = ((exponents > 0) + fractions / (1 << bits)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    if dtype == "float8_e5m2":
        values[-4:] = np.inf, np.nan, np.nan, np.nan
    values[-1] = np.nan
    return np.asarray(values, np.float32)


def _encode_float8(array: np.ndarray[Any, Any], dtype: str) -> bytes:
    """Round to the nearest even code, and to the largest finite one from above it."""
    finite = _float8s(dtype)[np.isfinite(_float8s(dtype))]
    halfways = (finite[:-1] + finite[1:]) / 2
    down, up = (np.searchsorted(halfways, np.abs(array), side) for side in ("left", "right"))
    codes = np.where(np.isnan(array), 0x7F, np.where(down % 2, up, down))
    return bytes((codes | np.signbit(array) << 7).astype(np.uint8))
