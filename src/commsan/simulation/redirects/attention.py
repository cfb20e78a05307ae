"""Attention goes through CUDA's operator, which the CPU's then computes.

Context parallelism and the policies of activation checkpointing know attention by that operator.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import DispatchKey, Tensor

from ..tensors.kernels import aten_library

_aten = torch.ops.aten
_FOR_GPU = _aten._scaled_dot_product_flash_attention.default
_FOR_GPU_BACKWARD = _aten._scaled_dot_product_flash_attention_backward.default
_FOR_CPU = _aten._scaled_dot_product_flash_attention_for_cpu.default
_FOR_CPU_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def install() -> None:
    library = aten_library()
    library.impl(_FOR_CPU.name(), "AutogradCPU", _choose, False)
    library.impl(_FOR_GPU.name(), "CPU", _forward, False)
    library.impl(_FOR_GPU_BACKWARD.name(), "CPU", _backward, False)


def _choose(*args: Any, attn_mask: Tensor | None = None, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        if attn_mask is None:
            return _FOR_GPU(*args, **kwargs)[:2]
        return _FOR_CPU._op_dk(DispatchKey.Autograd, *args, attn_mask=attn_mask, **kwargs)


def _forward(query: Tensor, key: Tensor, value: Tensor, *settings: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd(), torch._C.DisableTorchFunction():
        results = _FOR_CPU(query, key, value, *settings[:2], **kwargs)
        random_state = (
            query.new_zeros(2, dtype=torch.uint64),
            query.new_zeros((), dtype=torch.uint64),
        )
        return *results, None, None, query.size(2), key.size(2), *random_state, query.new_empty(0)


def _backward(*args: Any, **kwargs: Any) -> Any:
    tensors, dropout_and_causality = args[:6], args[10:12]
    with torch._C._AutoDispatchBelowAutograd(), torch._C.DisableTorchFunction():
        return _FOR_CPU_BACKWARD(*tensors, *dropout_and_causality, **kwargs)
