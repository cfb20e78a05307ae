"""What `torch.cuda`, `torch.accelerator` and their like answer: each GPU is an idle H100."""

from __future__ import annotations

import collections
import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from .. import gpus, options
from ..callers import is_called_by_job
from ..nccl import binding as nccl
from ..tensors import marks
from . import devices, factories, generators, streams
from .replacing import for_job, nothing, replace, returning, stand_in_class, wrap

CUDA_VERSION = "12.8"


class _Properties(types.SimpleNamespace):
    """A class of ours, so that a property which it lacks is not blamed on the job."""


_PROPERTIES = _Properties(
    name=options.GPU_NAME,
    total_memory=options.GPU_BYTES,
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 << 10,
    L2_cache_size=50 << 20,
    warp_size=32,
    is_integrated=False,
    is_multi_gpu_board=False,
    gcnArchName="",
    uuid="00000000-0000-0000-0000-000000000000",
)
_TENSOR_TYPES = (
    "Float",
    "Double",
    "Half",
    "BFloat16",
    "Long",
    "Int",
    "Short",
    "Char",
    "Byte",
    "Bool",
)


def _select(device: Any) -> None:
    index = devices.index_of(device)
    if index is not None and index >= 0:
        gpus.select(index)


class _DeviceContext(contextlib.ContextDecorator):
    """`torch.cuda.device`."""

    def __init__(self, device: Any) -> None:
        self.idx = devices.index_of(device) if devices.is_gpu(device) else None

    def __enter__(self) -> None:
        self._selected = gpus.selecting(self.idx)
        self._selected.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._selected.__exit__(*error)


def _tensor_type(name: str) -> type:
    """Return a class such as `torch.cuda.FloatTensor`."""
    on_cpu = getattr(torch, name)

    def construct(*args: Any, device: Any = None) -> Any:
        return on_cpu(*args).cuda(device)

    def is_instance(value: Any) -> bool:
        return isinstance(value, on_cpu) and not marks.is_on_host(value)

    return stand_in_class(getattr(torch.cuda, name), construct, is_instance)


def _setting_default_type(original: Any) -> Any:
    def set_default_tensor_type(kind: Any) -> None:
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        factories.defaults.has_gpu_tensor_type = ".cuda." in name
        original(name.replace(".cuda.", "."))

    return set_default_tensor_type


@contextlib.contextmanager
def _no_context(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _no_statistics(*_: Any, **__: Any) -> dict[str, int]:
    return collections.defaultdict(int)


_SHARED: dict[str, object] = {
    "is_available": for_job(returning(True), False),
    "device_count": for_job(gpus.count, 0),
    "synchronize": lambda device=None: nccl.synchronize(),
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    "memory_stats": _no_statistics,
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
        returning(0),
    ),
    **dict.fromkeys(
        ("empty_cache", "reset_peak_memory_stats", "reset_accumulated_memory_stats"), nothing
    ),
}
_FREE_MEMORY = returning((_PROPERTIES.total_memory, _PROPERTIES.total_memory))

_CUDA: dict[str, object] = {
    **_SHARED,
    "is_initialized": for_job(gpus.is_in_use, False),
    "set_device": _select,
    "current_device": gpus.current,
    "device": _DeviceContext,
    "device_of": lambda tensor: _DeviceContext(None),
    "get_device_name": returning(_PROPERTIES.name),
    "get_device_properties": returning(_PROPERTIES),
    "get_device_capability": returning((_PROPERTIES.major, _PROPERTIES.minor)),
    "get_arch_list": for_job(returning(["sm_90"]), []),
    **dict.fromkeys(
        ("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"), returning(True)
    ),
    "_lazy_call": lambda function, **kwargs: function(),
    **dict.fromkeys(("init", "_sleep", "ipc_collect", "set_sync_debug_mode"), nothing),
    # Streams and graphs
    "Stream": streams.Stream,
    "ExternalStream": streams.Stream,
    "Event": streams.Event,
    "default_stream": returning(streams.DEFAULT),
    "stream": streams.use_stream,
    "StreamContext": streams.use_stream,
    "CUDAGraph": streams.Graph,
    "graph": streams.capture,
    "graph_pool_handle": returning((0, 0)),
    "make_graphed_callables": lambda callables, *args, **kwargs: callables,
    "is_current_stream_capturing": lambda: torch._C._cuda_isCurrentStreamCapturing(),
    # Memory
    "mem_get_info": _FREE_MEMORY,
    "host_memory_stats": _no_statistics,
    "memory_summary": returning(""),
    "memory_snapshot": returning([]),
    "get_allocator_backend": returning("native"),
    **dict.fromkeys(
        ("memory_cached", "max_memory_cached", "utilization", "memory_usage", "temperature"),
        returning(0),
    ),
    **dict.fromkeys(("power_draw", "clock_rate", "device_memory_used"), returning(0)),
    **dict.fromkeys(
        (
            "reset_max_memory_allocated",
            "reset_max_memory_cached",
            "set_per_process_memory_fraction",
        ),
        nothing,
    ),
    # Random numbers
    **dict.fromkeys(("manual_seed", "manual_seed_all"), generators.manual_seed),
    **dict.fromkeys(("seed", "seed_all"), lambda: generators.of_gpu().seed() and None),
    "initial_seed": lambda: generators.of_gpu().initial_seed(),
    "get_rng_state": lambda device=None: generators.of_gpu().get_state(),
    "get_rng_state_all": lambda: [generators.of_gpu().get_state()] * gpus.count(),
    "set_rng_state": generators.set_state,
    "set_rng_state_all": lambda states: generators.set_state(states[0]) if states else None,
    "default_generators": generators.OfEachGpu(),
    **{f"{kind}Tensor": _tensor_type(f"{kind}Tensor") for kind in _TENSOR_TYPES},
}

TABLES: dict[str, dict[str, object]] = {
    "torch": {
        "device": stand_in_class(devices.Device, devices.make_device),
        "Generator": stand_in_class(generators.Generator, generators.make_generator),
    },
    "torch.cuda": _CUDA,
    "torch.cuda.memory": dict.fromkeys(
        ("_record_memory_history", "_dump_snapshot", "_set_allocator_settings"), nothing
    ),
    "torch.cuda.nvtx": {
        **dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), nothing),
        "range": _no_context,
    },
    "torch.cuda.profiler": {"start": nothing, "stop": nothing, "profile": _no_context},
    "torch.autograd.profiler": {"emit_nvtx": _no_context},
    "torch.cuda.amp.common": {"amp_definitely_not_available": returning(False)},
    "torch.accelerator": {
        **_SHARED,
        "current_accelerator": for_job(returning(devices.Device("cuda")), None),
        **dict.fromkeys(("set_device_index", "set_device_idx"), _select),
        **dict.fromkeys(("current_device_index", "current_device_idx"), gpus.current),
        "device_index": _DeviceContext,
        "get_memory_info": _FREE_MEMORY,
    },
    "torch.backends.cuda": {"is_built": for_job(returning(True), False)},
    # The CPU has only these two kinds of attention, so they cannot be turned off.
    "torch._C": dict.fromkeys(("_set_sdp_use_flash", "_set_sdp_use_math"), nothing),
}
# What libraries of kernels take from `torch._C`, as it is quicker than `torch.cuda`.
_NATIVE: dict[str, object] = {
    "_cuda_getCurrentRawStream": lambda index: streams.current_stream().cuda_stream,
    "_cuda_getDevice": gpus.current,
    "_cuda_getDeviceCount": gpus.count,
    "_cuda_setDevice": _select,
}


def install() -> None:
    for name, table in TABLES.items():
        replace(sys.modules[name], table)
    wrap(torch, "set_default_tensor_type", _setting_default_type)
    # FSDP's offloading waits for its stream, which to torch is the CPU's.
    torch.cpu.Stream.synchronize = lambda self: nccl.synchronize_stream()
    torch._C.__getattr__ = _native
    if torch.version.cuda is None:
        del torch.version.cuda
        torch.version.__getattr__ = _version


def _native(name: str) -> object:
    """Torch takes these names for a sign of a build with CUDA, so only the job finds them."""
    if name not in _NATIVE or not is_called_by_job():
        raise AttributeError(f"module 'torch._C' has no attribute {name!r}")
    return _NATIVE[name]


def _version(name: str) -> str | None:
    if name != "cuda":
        raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
    return CUDA_VERSION if is_called_by_job() else None
