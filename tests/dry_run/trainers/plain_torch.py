"""torch's own ways to train on several GPUs."""

import functools
import os

import cases
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

WIDTH = 8192  # each layer has 256 MiB
GPU = int(os.environ["LOCAL_RANK"])


def layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))


def train(model, optimizer=None, steps=2, shape=(8, WIDTH), scaler=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    scale = scaler.get_scale()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(shape, device="cuda")).float().square().mean()
        cases.assert_on_nccl(loss)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == scale  # it falls when a step is skipped
    return optimizer


def fsdp1(variant):
    options = {
        "full": {"sync_module_states": True},
        "offload": {"cpu_offload": fsdp.CPUOffload(True), "use_orig_params": True},
        "hybrid": {"sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD},
    }[variant]
    model = fsdp.FullyShardedDataParallel(
        layers(),
        device_id=GPU,
        auto_wrap_policy=functools.partial(size_based_auto_wrap_policy, min_num_params=1 << 20),
        mixed_precision=fsdp.MixedPrecision(torch.half, torch.half),
        **options,
    )
    optimizer = train(model, scaler=ShardedGradScaler())
    model.clip_grad_norm_(1.0)
    whole = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    with model.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, whole):
        state = model.state_dict(), model.optim_state_dict(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(state, "whole.pt")
    dist.barrier()
    assert torch.load("whole.pt")[0]["0.weight"].shape == (WIDTH, WIDTH)


def zero_redundancy():
    model = DDP(layers().cuda(), device_ids=[GPU])
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train(model, optimizer).consolidate_state_dict()
    assert dist.get_rank() or len(optimizer.state_dict()["state"]) == 6


def sync_batch_norm():
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3))
    model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda(), device_ids=[GPU])
    train(model, shape=(32, 3, 224, 224))
    train(model, shape=(2, 3, 6, 6))


def hook(name):
    model = DDP(layers().cuda(), device_ids=[GPU], gradient_as_bucket_view=True)
    if name == "power_sgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        model.register_comm_hook(None, getattr(default_hooks, f"{name}_compress_hook"))
    train(model, steps=4)


def join():
    model = DDP(layers().cuda(), device_ids=[GPU])
    with Join([model]):
        train(model, steps=2 + dist.get_rank())


def checkpoint(how):
    model = fsdp.fully_shard(layers())
    optimizer = train(model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if how == "async":
        dcp.async_save(
            state, checkpoint_id=how, process_group=dist.new_group(backend="gloo")
        ).result()
    else:
        dcp.save(state, checkpoint_id=how)
    dcp.load(state, checkpoint_id=how)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, optimizer)
    assert {int(each["step"]) for each in optimizer.state.values()} == {4}


def profiler():
    model = DDP(layers().cuda(), device_ids=[GPU])
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA], profile_memory=True) as profile:
        train(model)
    profile.export_chrome_trace(f"trace{dist.get_rank()}.json")
    assert "aten::addmm" in profile.key_averages().table(sort_by="cuda_time_total")
    with torch.autograd.profiler.emit_nvtx(), torch.profiler.record_function("step"):
        train(model)


torch.cuda.set_device(GPU)
dist.init_process_group("nccl")
cases.run(globals())
