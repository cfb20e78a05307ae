"""The functions behind SyncBatchNorm, which torch has for GPUs alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .replacing import replace


def install() -> None:
    replace(torch, _FUNCTIONS)


def _others(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _others(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _wide(counts).sum()
    shares = counts[:, None] / total
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.data.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(
    input: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return (input * _by_channel(scale, input) + _by_channel(shift, input)).to(input.dtype)


def _backward_sums(
    gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *wanted: bool
) -> tuple[Tensor, ...]:
    plain = _wide(gradient).sum(_others(input))
    weighted = (gradient * (input - _by_channel(mean, input))).sum(_others(input))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, weighted, (weighted * invstd).to(dtype), plain.to(dtype)


def _backward(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Any,
    plain: Tensor,
    weighted: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    scale = invstd if weight is None else invstd * weight
    slope = _by_channel(weighted / total * invstd**2, input)
    rest = gradient - _by_channel(plain / total, input) - (input - _by_channel(mean, input)) * slope
    return (rest * _by_channel(scale, input)).to(input.dtype)


_FUNCTIONS = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}
