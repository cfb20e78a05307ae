"""Runs megatron_gpt.py on Gloo, with every value really computed."""

import contextlib
import functools
import runpy
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron_layer_norm import on_cpu

STREAM = SimpleNamespace(wait_stream=lambda stream: None, synchronize=lambda: None)

for name in ("empty", "ones", "arange", "randint"):
    setattr(torch, name, on_cpu(getattr(torch, name)))
torch.cuda.set_device = torch.cuda.synchronize = lambda device=None: None
torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = lambda *_, **__: STREAM
torch.cuda.stream = contextlib.nullcontext
torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
dist.init_process_group = functools.partial(lambda start, _: start("gloo"), dist.init_process_group)

runpy.run_module("megatron_gpt", run_name="__main__")
