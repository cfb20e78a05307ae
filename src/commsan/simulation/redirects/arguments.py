"""The places where the job hands a GPU to torch's own Python, which must get the CPU."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ...recorder.training.patching import when_imported
from .. import gpus
from ..callers import is_called_by_job
from ..tensors import marks
from ..tensors.made_up import CPU
from . import devices, factories
from .devices import to_cpu, type_to_cpu
from .replacing import Function, converting, returning, wrap


def _without_gpus(ids: Any) -> None:
    """DDP moves its inputs to this GPU, which makes no difference here."""
    for each in ids if isinstance(ids, list | tuple) else [ids]:
        to_cpu(each)


def _for_mesh(kind: Any) -> Any:
    """A mesh of GPUs selects the rank's own, unless the job has already used one."""
    if devices.is_gpu(kind) and not gpus.is_in_use():
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        gpus.select(int(os.environ.get("LOCAL_RANK", rank % gpus.count())))
    return type_to_cpu(kind)


def _for_fsdp(device: Any) -> Any:
    to_cpu(device)
    return CPU


def _unnamed(hook: Any) -> Any:
    if not getattr(hook, "__name__", "").startswith("bf16_compress"):
        return hook
    return functools.wraps(hook, assigned=())(lambda *args: None)


_Converters = dict[str, Callable[[Any], Any]]
_DEVICE: _Converters = {"device": to_cpu}
_DEVICE_TYPE: _Converters = {"device_type": type_to_cpu}

# By module and function: what each argument is changed by.
TABLE: dict[str, dict[str, _Converters]] = {
    "torch.amp": {
        "GradScaler.__init__": {"device": type_to_cpu},
        "custom_fwd": _DEVICE_TYPE,
        "custom_bwd": _DEVICE_TYPE,
    },
    "torch.random": {"fork_rng": {"devices": returning([])}},
    "torch.nn.parallel.distributed": {
        "DistributedDataParallel.__init__": {
            "device_ids": _without_gpus,
            "output_device": returning(None),
        },
        # These refuse SyncBatchNorm and bfloat16 without a GPU.
        "DistributedDataParallel._passing_sync_batchnorm_handle": {
            "module": lambda module: torch.nn.Identity() if gpus.is_in_use() else module
        },
        "DistributedDataParallel._check_comm_hook": {"hook": _unnamed},
    },
    # Workers would multiply the processes, and are forked from ranks that seem to fill all memory.
    "torch.utils.data.dataloader": {
        "DataLoader.__init__": {
            **dict.fromkeys(("num_workers", "timeout"), returning(0)),
            **dict.fromkeys(("pin_memory", "persistent_workers"), returning(False)),
            **dict.fromkeys(("prefetch_factor", "multiprocessing_context"), returning(None)),
        },
    },
    "torch.optim.optimizer": {
        "Optimizer.__init__": {
            "defaults": lambda given: (
                {**given, "capturable": False} if given.get("capturable") else given
            )
        },
    },
    "torch.distributed.device_mesh": {
        "DeviceMesh.__init__": {"device_type": _for_mesh},
    },
    "torch.distributed.fsdp.fully_sharded_data_parallel": {
        "FullyShardedDataParallel.__init__": {"device_id": _for_fsdp},
    },
    "torch.distributed.fsdp._init_utils": {
        "_init_intra_and_inter_node_groups": {"num_devices_per_node": lambda _: gpus.count()},
        "_check_module_states_for_sync_module_states": {"module_states": returning([])},
    },
    "torch.distributed.fsdp.sharded_grad_scaler": {
        "ShardedGradScaler.__init__": {"device": type_to_cpu},
    },
    "torch.distributed.pipelining.stage": {
        "PipelineStage.__init__": _DEVICE,
        "_PipelineStage.__init__": _DEVICE,
    },
}
# Native functions whose first argument is a type of device, and "cuda" if they are given none.
_AUTOCAST_SETTINGS = (
    *("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"),
)


def install() -> None:
    for module, functions in TABLE.items():
        when_imported(module, functools.partial(_convert, functions))
    when_imported("torch.distributed.device_mesh", _show_mesh_on_gpus)
    when_imported("torch.distributed.fsdp._flat_param", _copy_offloaded_parameters)
    for name in _AUTOCAST_SETTINGS:
        wrap(torch, name, _for_cpu_autocast)
    torch.get_autocast_gpu_dtype = functools.partial(torch.get_autocast_dtype, "cpu")
    wrap(torch.amp.autocast, "__init__", _autocasting)
    wrap(torch._C._nn, "_parse_to", _naming_numbered_gpu)
    wrap(torch, "get_default_device", _naming_default_gpu)
    wrap(torch, "get_device_module", _naming_cuda)
    # It comes before torch's own, and takes both a checkpoint's devices and `map_location`.
    torch.serialization.register_package(
        1, returning(None), lambda storage, place: storage if devices.is_gpu(place) else None
    )


def _convert(functions: dict[str, _Converters], module: ModuleType) -> None:
    for path, converters in functions.items():
        owner, _, name = path.rpartition(".")
        wrap(getattr(module, owner, None) if owner else module, name, converting(converters))


def _show_mesh_on_gpus(module: ModuleType) -> None:
    def device_type(self: Any) -> str:
        kind: str = vars(self).get("_device_type") or vars(self)["device_type"]
        return "cuda" if kind == "cpu" and gpus.is_in_use() and is_called_by_job() else kind

    def store(self: Any, kind: str) -> None:
        vars(self)["device_type"] = kind  # where older releases keep it

    module.DeviceMesh.device_type = property(device_type, store)


def _copy_offloaded_parameters(module: ModuleType) -> None:
    """FSDP moves a parameter to the host, and then frees the memory that it was in."""

    def copying(original: Function) -> Function:
        return lambda *args, **kwargs: original(*args, **kwargs, copy=True)

    wrap(module.FlatParamHandle, "flat_param_to", copying)


def _for_cpu_autocast(original: Function) -> Function:
    def setting(*args: Any, **kwargs: Any) -> Any:
        args = (kwargs.pop("device_type"), *args) if "device_type" in kwargs else args
        if args and isinstance(args[0], str):
            return original(type_to_cpu(args[0]), *args[1:], **kwargs)
        return original("cpu", *args, **kwargs)

    return setting


def _autocasting(original: Function) -> Function:
    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if devices.is_gpu(device_type) and dtype is None and not torch.is_autocast_enabled("cpu"):
            dtype = torch.float16  # the CPU's default is bfloat16
        original(self, type_to_cpu(device_type), dtype, *args, **kwargs)

    return init


def _naming_numbered_gpu(original: Function) -> Function:
    """`Module.to` parses its arguments here, and then moves each tensor."""

    def parse(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is int:
            args = (devices.make_device(args[0]), *args[1:])
        if type(kwargs.get("device")) is int:
            kwargs["device"] = devices.make_device(kwargs["device"])
        device, *rest = original(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and not marks.is_on_host(args[0]):
            device = devices.guessed(gpus.usual()) if device == CPU else device
        return device, *rest

    return parse


def _naming_default_gpu(original: Function) -> Function:
    def get_default_device() -> Any:
        gpu = factories.default_gpu()
        if gpu is None or not is_called_by_job():
            return original() if gpu is None else CPU
        index = devices.index_of(gpu)
        return devices.Device("cuda", gpus.current() if index is None else index)

    return get_default_device


def _naming_cuda(original: Function) -> Function:
    def get_device_module(device: Any = None) -> Any:
        return original(device or ("cuda" if is_called_by_job() else "cpu"))

    return get_device_module
