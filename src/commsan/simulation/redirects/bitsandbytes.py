"""bitsandbytes uses its kernels for the CPU. Many libraries import it wherever it is installed."""

from __future__ import annotations

import functools

from ...recorder.training.patching import when_imported
from ..tensors import kernels
from .replacing import nothing, replace


def install() -> None:
    no_gpu = functools.partial(replace, table={"get_cuda_specs": nothing})
    when_imported("bitsandbytes.cuda_specs", no_gpu)
    when_imported("bitsandbytes", lambda module: kernels.intercept("bitsandbytes"))
