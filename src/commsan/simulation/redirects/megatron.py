"""Megatron's CUDA extensions, some of which come with Apex, are neither built nor needed."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from ...recorder.training.patching import when_imported
from .replacing import nothing, returning
from .triton import skip_launch


def _made_up_like(tensor: Tensor, *_: Any) -> Tensor:
    result = tensor.clone()
    skip_launch(result)
    return result


_SOFTMAX = SimpleNamespace(
    forward=_made_up_like, backward=_made_up_like, get_batch_per_block=returning(1)
)
EXTENSIONS = {
    "fused_weight_gradient_mlp_cuda": SimpleNamespace(
        wgrad_gemm_accum_fp32=skip_launch, wgrad_gemm_accum_fp16=skip_launch
    ),
    "scaled_softmax_cuda": _SOFTMAX,
    "scaled_masked_softmax_cuda": _SOFTMAX,
    "scaled_upper_triang_masked_softmax_cuda": _SOFTMAX,
}


def install() -> None:
    for name in ("megatron.fused_kernels", "megatron.legacy.fused_kernels"):
        when_imported(name, _skip_builds)


def _skip_builds(module: ModuleType) -> None:
    vars(module)["load"] = nothing
