"""Makes up for the ways in which the CPU's operators differ from CUDA's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...recorder.training.patching import when_imported
from ..tensors import marks
from ..tensors.kernels import aten_library
from .replacing import Function, wrap

# Autocast runs these in float32 on CUDA but not on the CPU, and the dtypes of messages follow.
_IN_FLOAT32 = (
    *("layer_norm", "native_layer_norm", "group_norm", "softmax.int", "log_softmax.int", "sum"),
    *("sum.dim_IntList", "cumsum", "cumprod", "logsumexp", "linalg_vector_norm", "softplus"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "erfinv", "acos"),
    *("asin", "cosh", "sinh", "tan", "pow.Tensor_Scalar", "cosine_similarity", "dist", "renorm"),
)
_AUTOCAST = torch._C.DispatchKeySet(torch.DispatchKey.AutocastCPU)


def install() -> None:
    library = aten_library()
    for name in _IN_FLOAT32:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCPU"):
            library.impl(f"aten::{name}", "AutocastCPU", _in_float32(name), False)
    wrap(torch, "histc", _counting_integers)
    wrap(Tensor, "histc", _counting_integers)
    when_imported("torch.distributed.tensor", _shard_attention)
    when_imported("torch.nn.attention.flex_attention", _replace_flex_attention)


def _in_float32(name: str) -> Callable[..., Any]:
    base, _, overload = name.partition(".")

    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_narrow else value

    def kernel(*args: Any, **kwargs: Any) -> Any:
        operator = getattr(getattr(torch.ops.aten, base), overload or "default")
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST), torch._C.DisableTorchFunction():
            return operator(*map(widened, args), **kwargs)

    return kernel


def _counting_integers(original: Function) -> Function:
    """The CPU's takes no integers, and as floats they could be large and so be made up."""

    def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
        if input.is_floating_point():
            return original(input, bins, min, max)
        values = input.flatten().long()
        if min == max:
            min, max = int(values.min()), int(values.max())
        counted = (values >= min) & (values <= max)
        slots = ((values - int(min)) * bins // (int(max - min) or 1)).clamp(0, bins - 1)
        return values.new_zeros(bins).index_add(0, slots, counted.long()).to(input.dtype)

    return histc


def _replace_flex_attention(module: ModuleType) -> None:
    wrap(module, "flex_attention", _plain_attention)


def made_up_attention(query: Tensor, key: Tensor, value: Tensor, is_grouped: bool) -> Tensor:
    attend = torch.nn.functional.scaled_dot_product_attention
    output = attend(query, key, value, enable_gqa=is_grouped)
    if marks.has_memory(output):
        marks.mark_made_up(marks.storage_of(output))
    return output


def _plain_attention(original: Function) -> Function:
    """The CPU's flex attention has no backward pass. This has its shapes, but not its values."""
    parameters = inspect.signature(original)

    def flex_attention(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        query, key, value = given["query"], given["key"], given["value"]
        output = made_up_attention(query, key, value, given.get("enable_gqa", False))
        if wanted := given.get("return_aux"):
            scores = [output.float().sum(-1) if each else None for each in wanted]
            return output, original.__globals__["AuxOutput"](*scores)
        return (output, output.float().sum(-1)) if given.get("return_lse") else output

    return flex_attention


def _shard_attention(module: ModuleType) -> None:
    """DTensor has rules for CUDA's attention alone. Batches and heads can be sharded."""
    from torch.distributed.tensor.experimental import register_sharding

    def rule(outputs: int, inputs: int) -> Function:
        def placements(*args: Any, **kwargs: Any) -> list[Any]:
            rest = [None] * (len(args) - inputs)
            kinds = (module.Replicate(), module.Shard(0), module.Shard(1))
            return [([kind] * outputs, [*[kind] * inputs, *rest]) for kind in kinds]

        return placements

    aten = torch.ops.aten
    register_sharding(aten._scaled_dot_product_flash_attention_for_cpu.default)(rule(2, 3))
    register_sharding(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)(rule(3, 6))
