"""Puts all the redirects in place."""

from __future__ import annotations

import importlib

_PARTS = (
    "factories",
    "tensor_methods",
    "cuda",
    "arguments",
    "cpu_operators",
    "attention",
    "dtensor",
    "batch_norm",
    "checkpoints",
    "gpu_kernels",
    # Other packages
    "absent",
    "bitsandbytes",
    "deepspeed",
    "flash_attn",
    "megatron",
    "safetensors",
    "triton",
)


def install() -> None:
    for part in _PARTS:
        importlib.import_module(f".{part}", __package__).install()
