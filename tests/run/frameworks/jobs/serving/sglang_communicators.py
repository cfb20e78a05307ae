"""SGLang's groups and communicators on two CPU ranks. Only the hardware is stood in for."""

import logging
import os
import sys
import traceback
from importlib import import_module
from types import SimpleNamespace

import ipc_stand_in
import torch
from sglang.srt.distributed import parallel_state

COMMUNICATORS = "sglang.srt.distributed.device_communicators"
CASE, RANK = sys.argv[1], int(os.environ["RANK"])


class Runtime:
    """The part of the CUDA runtime that shares a buffer."""

    def cudaMalloc(self, size):
        pointer, self.handle = ipc_stand_in.allocate_shared_buffer_and_handle(size)
        return SimpleNamespace(value=pointer)

    def cudaIpcGetMemHandle(self, _):
        return self.handle

    def cudaIpcOpenMemHandle(self, handle):
        return SimpleNamespace(value=ipc_stand_in.open_mem_handle(handle))


def make_group():
    custom = import_module(f"{COMMUNICATORS}.custom_all_reduce")
    ipc_stand_in.install(custom.ops)
    custom.ops.IS_CUSTOM_AR_AVAILABLE, custom.CudaRTLibrary = True, Runtime
    custom.can_use_custom_all_reduce_with_nvlink = lambda **_: True
    custom.dispatch_custom_allreduce = lambda **_: custom.CustomAllreduce  # as on a GPU
    torch.distributed.init_process_group("gloo")
    return parallel_state.init_model_parallel_group(
        [[0, 1]], RANK, "gloo", use_pynccl=False, use_custom_allreduce=True, group_name="tp"
    )


def sound(group):
    for name in (
        *("custom_all_reduce_v2", "quick_all_reduce", "multicast_all_gather"),
        *("triton_symm_mem_ag", "vocab_gather"),
    ):
        import_module(f"{COMMUNICATORS}.{name}")
    tensor = torch.full((8,), RANK + 1.0)
    # The coordinator itself gives only a device's tensors to this communicator.
    total = group.ca_comm.custom_all_reduce(tensor) + group.all_reduce(tensor)
    print(f"total {total.sum()}\n", end="")


def cpu(group):
    print(f"total {group.all_reduce(torch.full((8,), RANK + 1.0)).sum()}\n", end="")


def mismatch(group):
    group.ca_comm.custom_all_reduce(torch.ones(8 if RANK else 16))  # mismatch


def fail(group):
    if RANK == 1:
        raise ValueError("this layer cannot take that input")  # fail
    group.all_reduce(torch.ones(8))


def run_scheduler_process():
    """SGLang's function of this name needs a GPU. Like it, this one logs, and exits later."""
    try:
        group = make_group()
        globals()[CASE](group)
        group.barrier()
    except Exception:
        logging.error("Scheduler hit an exception: %s", traceback.format_exc())
    else:
        torch.distributed.destroy_process_group()
        return
    sys.exit(1)


if CASE == "cpu":
    parallel_state.is_shm_available = lambda *_: True
    torch.ops.sgl_kernel.shm_allreduce = lambda tensor, _: tensor
run_scheduler_process()
