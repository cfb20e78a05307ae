"""vLLM's groups and CUDA communicators on two CPU ranks. Only the hardware is stood in for."""

import os
import sys
import time
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import ipc_stand_in
import torch
from vllm import _custom_ops as ops
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state, tensor_model_parallel_all_reduce
from vllm.platforms import current_platform

COMMUNICATORS = "vllm.distributed.device_communicators"
CASE, RANK = sys.argv[1], int(os.environ["RANK"])


def use_cuda_communicator():
    ipc_stand_in.install(ops)
    platform = type(current_platform)
    platform.get_device_communicator_cls = lambda _: (
        f"{COMMUNICATORS}.cuda_communicator.CudaCommunicator"
    )
    custom = import_module(f"{COMMUNICATORS}.custom_all_reduce")
    custom._can_p2p = lambda *_: True
    custom.current_platform = SimpleNamespace(
        **dict.fromkeys(("is_cuda", "is_rocm", "get_device_capability"), bool),
        **dict.fromkeys(("is_cuda_alike", "is_fully_connected"), lambda *_: True),
        visible_device_id_to_physical_device_id=lambda _: RANK,
    )
    torch.cuda.is_current_stream_capturing = lambda: False
    if "REAL_NCCL_LIBRARY" not in os.environ:
        os.environ["VLLM_DISABLE_PYNCCL"] = "1"
        return
    from real_nccl.library import Nccl

    nccl = Nccl(RANK)
    os.environ["VLLM_NCCL_SO_PATH"] = nccl.path
    stream = SimpleNamespace(cuda_stream=nccl.stream.value, synchronize=lambda: None)
    import_module(f"{COMMUNICATORS}.pynccl").current_stream = lambda: stream


def use_cpu_kernels():
    os.environ["VLLM_DIST_IDENT"] = "test"

    def init_shm_manager(name, size, rank, threads):
        _, handle = ipc_stand_in.allocate_shared_buffer_and_handle(1 << 16)
        handles = [None] * size
        torch.distributed.all_gather_object(handles, handle)
        pointers = [ipc_stand_in.open_mem_handle(each) for each in handles]
        return ipc_stand_in.init_custom_ar(pointers, None, rank, True)

    kernels = torch.ops._C
    kernels.init_shm_manager, kernels.join_shm_manager = init_shm_manager, lambda *_: None
    kernels.shm_allreduce = lambda kernel, tensor: ipc_stand_in.all_reduce(kernel, tensor, tensor)
    kernels.shm_all_gather = kernels.shm_gather = lambda *_: None


def layer(tensor):
    return tensor_model_parallel_all_reduce(tensor) + 1  # layer


def sound(group):
    custom = group.device_communicator.ca_comm
    total = layer(torch.full((4, 8), RANK + 1.0))
    total += torch.compile(layer, backend="eager", fullgraph=True)(total)
    with custom.capture():
        layer(total)  # a warm-up, which sends nothing
    layer(torch.ones(3))  # too odd a size for the custom kernel
    print(f"total {total.sum()}\n", end="")
    for name in ("all2all", "aiter_custom_all_reduce"):
        import_module(f"{COMMUNICATORS}.{name}")


def other_kernels(group):
    """These kernels do nothing. Each communicator gets one call that it takes."""
    half, device = torch.ones(4, 8, dtype=torch.bfloat16), torch.device("cpu")
    custom = import_module(f"{COMMUNICATORS}.custom_all_reduce")
    platform = custom.current_platform
    platform.is_cuda = lambda: True
    platform.get_device_capability = lambda: SimpleNamespace(as_version_str=lambda: "9.0")
    ops.custom_all_gather = ops.custom_reduce_scatter = Mock()
    for tensor in (half, torch.ones(4, 8, dtype=torch.int32)):  # it declines the second
        group.device_communicator.custom_all_gather(tensor)
        group.device_communicator.custom_reduce_scatter(tensor)

    symmetric = import_module(f"{COMMUNICATORS}.symm_mem")
    symmetric.current_platform, symmetric.torch_symm_mem = platform, Mock(empty=torch.empty)
    torch.accelerator.set_device_index = torch.ops.symm_mem.two_shot_all_reduce_ = Mock()
    communicator = symmetric.SymmMemCommunicator(group.cpu_group, device)
    communicator.all_reduce(inp=half)
    communicator.all_reduce(half.float())

    quick = import_module(f"{COMMUNICATORS}.quick_all_reduce")
    os.environ["VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"] = "FP"
    quick.current_platform, quick.quick_ar = platform, True
    quick.ops = Mock(qr_max_size=lambda: 1 << 20, qr_get_handle=lambda _: b"")
    quick.QuickAllReduce._rocm_arch_available = lambda _: True
    quick.QuickAllReduce(group.cpu_group, device).quick_all_reduce(half)

    flashinfer = import_module(f"{COMMUNICATORS}.flashinfer_all_reduce")
    flashinfer.current_platform, flashinfer.fi_ar_available = platform, True
    flashinfer.flashinfer_comm = flashinfer.get_fi_ar_workspace = Mock()
    flashinfer.PassConfig = Mock(default_fi_allreduce_fusion_max_size_mb=lambda: {2: 1})
    flashinfer.FlashInferAllReduce(group.cpu_group, device).all_reduce(half)


class OnDevice(torch.Tensor):
    device = torch.device("cuda")


def captured(group):
    custom = group.device_communicator.ca_comm
    torch._C._cuda_isCurrentStreamCapturing = lambda: False
    custom.custom_all_reduce(torch.ones(8).as_subclass(OnDevice))
    torch._C._cuda_isCurrentStreamCapturing = torch.cuda.is_current_stream_capturing = lambda: True
    with custom.capture():
        custom.custom_all_reduce(torch.ones(8).as_subclass(OnDevice))


def cpu(group):
    print(f"total {layer(torch.full((8,), RANK + 1.0)).sum()}\n", end="")
    group.all_gather(torch.ones(8))
    group.gather(torch.ones(8), dst=1)


def cpu_compiled(group):
    from vllm.compilation.decorators import support_torch_compile

    @support_torch_compile
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()

        def forward(self, tensor: torch.Tensor):
            return layer(tensor)

    kernel = torch.library.custom_op(
        "stand_in::double", double, mutates_args=["tensor"], schema="(Tensor(a!) tensor) -> ()"
    )
    torch.ops._C.shm_allreduce = lambda _, tensor: kernel(tensor)
    group.device_communicator.dist_module.handle = 0
    config = VllmConfig()
    config.compilation_config.mode = CompilationMode.DYNAMO_TRACE_ONCE
    config.compilation_config.backend = "eager"
    with set_current_vllm_config(config):
        total = Model()(torch.ones(8)).sum()
    print(f"total {total}\ntraced {config.compilation_config.traced_files}\n", end="")


def double(tensor):
    tensor *= 2


def mismatch(group):
    layer(torch.ones(8 if RANK else 16))


def nccl_mismatch(group):
    layer(torch.ones(3 if RANK else 5))


def absent(group):
    if RANK == 1:
        time.sleep(600)  # absent
    layer(torch.ones(8))


def exits_in_set_up(group):
    with group.device_communicator.ca_comm.capture():
        pass


if CASE.startswith("cpu"):
    use_cpu_kernels()
else:
    use_cuda_communicator()
    type(current_platform).use_custom_op_collectives = lambda _: True
if CASE == "raises_in_set_up" and RANK == 1:
    ops.open_mem_handle = ipc_stand_in.raise_as_torch_does
if CASE == "exits_in_set_up" and RANK == 1:
    ops.register_graph_buffers = ipc_stand_in.exit_as_the_kernels_do
with set_current_vllm_config(VllmConfig()):
    parallel_state.init_distributed_environment(2, RANK, "env://", RANK, "gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
globals()[CASE](parallel_state.get_tp_group())
parallel_state.get_world_group().barrier()
parallel_state.destroy_model_parallel()
parallel_state.destroy_distributed_environment()
