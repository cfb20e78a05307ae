"""Installs the simulated NCCL with the rules that only tests need."""

import contextlib
import gc
import inspect
import os
import sys
from types import CodeType, FunctionType

import torch
import torch.distributed as dist

from . import package, reads
from .package import GENERATIONS, binding

DEVICE = torch.device("cpu", 0)
Options, capture, synchronize = binding.backend.Options, binding.capture, binding.synchronize


def install(generation=None):
    """Stand in for "nccl" or "nccl2". The default is NCCL_STAND_IN's value, or else "nccl"."""
    host = binding.host
    if host.is_installed:
        if generation not in (None, host.generation.name):
            raise RuntimeError(f"{host.generation.name} is already installed")
        return
    generation = generation or os.environ.get("NCCL_STAND_IN") or "nccl"
    if generation not in GENERATIONS:
        raise ValueError(f"{generation!r} is not one of {', '.join(GENERATIONS)}")
    _disguise()
    reads.install()
    binding.install(GENERATIONS[generation])
    binding.frames.replace_function("_new_process_group_helper", _preferring_nccl)


@contextlib.contextmanager
def stream(name):
    """Make the stream of this name the calling thread's current one."""
    outer = binding.current_stream()
    binding.set_stream(name)
    try:
        yield
    finally:
        binding.set_stream(outer)


def _preferring_nccl(original):
    """Programs that are written for Gloo get the stand-in as their default group."""
    signature = inspect.signature(original)

    def helper(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        is_replaced = not dist.is_initialized() and given["backend"] in ("gloo", "undefined")
        if is_replaced or "nccl" in given["backend"]:
            given["backend"] = "nccl"
        return original(**given)

    return helper


def _disguise():
    """Give our code a file name in angle brackets, like the interpreter's own, and no compiling.

    NCCL's frames are native, so these must not pass for the job's in any stack.
    """
    ours = (f"{package.NAME}.", f"{__package__}.")
    modules = [module for name, module in sys.modules.items() if name.startswith(ours)]
    for function in gc.get_referrers(*map(vars, modules)):
        if isinstance(function, FunctionType) and function.__module__.startswith(ours):
            file = f"<{__package__}.{function.__module__.rpartition('.')[2]}>"
            function.__code__ = _disguised(function.__code__, file)
    binding.frames.own_files.append(f"<{__package__}.")


def _disguised(code, file):
    inner = (_disguised(c, file) if isinstance(c, CodeType) else c for c in code.co_consts)
    return binding.frames.uncompiled(code.replace(co_filename=file, co_consts=tuple(inner)))
