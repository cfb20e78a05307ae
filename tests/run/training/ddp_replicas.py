"""Training loops for --check-training, each in a world of its own: NAME...

They take four ranks, unless only plain DDP is used. With SHARED_GPU=1, they run on NCCL.
"""

import contextlib
import gc
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.empty(0).device
KEPT = []  # models that are still alive when their world ends


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.up, self.down, self.norm = nn.Linear(8, 16), nn.Linear(16, 8), nn.LayerNorm(8)

    def forward(self, x, *_, **__):
        return self.norm(self.down(self.up(x).tanh()))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.05, **options)


def batch(seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return torch.randn(4, 8)


def backward(model, *inputs, **options):
    (model(*inputs or [batch()], **options) - 1).square().mean().backward()


def steps(model, optimizer=None, count=6, seed=None):
    """Yield each step's number between its backward pass and its update."""
    optimizer = optimizer or sgd(model)
    for step in range(1, count + 1):
        optimizer.zero_grad()
        backward(model, batch(None if seed is None else 100 * seed + step))
        yield step
        optimizer.step()  # step


def train(*arguments, **options):
    list(steps(*arguments, **options))


def train_on(model, batches):
    optimizer = sgd(model)
    for x in batches:  # loader
        optimizer.zero_grad()
        backward(model, x)
        optimizer.step()


def nudge(parameter, rank):
    if rank == RANK:
        getattr(parameter, "_local_tensor", parameter).detach().view(-1)[0] += 1e-3


def mesh(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def pair():
    return dist.new_subgroups(2)[0]


def tensor_parallel(grid):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(Network(), grid, plan)


def scheduler_on_one_rank():
    model = DDP(Network())
    optimizer = sgd(model)
    for step in steps(model, optimizer):
        if RANK == 0 and step >= 3:
            optimizer.param_groups[0]["lr"] /= 2


def accumulate_within_closures(model, optimizer):
    for _ in range(5):
        optimizer.zero_grad()
        with model.no_sync():
            backward(model)
        optimizer.step(lambda: backward(model))  # step


def closure_with_two_rates():
    model = DDP(Network())
    accumulate_within_closures(model, torch.optim.SGD(model.parameters(), lr=0.1 + (RANK == 1)))


def loss_scale():
    model = DDP(Network())
    optimizer, scaler = sgd(model), torch.amp.GradScaler(DEVICE.type, 256 if RANK == 1 else 1024)
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale((model(batch()) - 1).square().mean()).backward()
        scaler.step(optimizer)  # step
        scaler.update()


def checkpoint_on_one_rank():
    model = DDP(Network())
    nudge(model.module.down.weight, 0)
    train(model)


def composable():
    model = replicate(Network())
    for step in steps(model):
        nudge(model.down.bias, 3 if step == 2 else None)


def state_on_one_rank():
    model = DDP(Network())
    optimizer = sgd(model, momentum=0.9)
    for each in model.parameters():
        optimizer.state[each]["momentum_buffer"] = torch.full_like(each, RANK == 0)
    train(model, optimizer)


def clipped_on_one_rank():
    model = DDP(Network())
    for step in steps(model):
        if RANK == 2 and step > 1:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def update_skipped():
    model = DDP(Network())
    optimizer = sgd(model)
    for step in range(1, 7):
        optimizer.zero_grad()
        backward(model)
        if (RANK, step) != (3, 4):
            optimizer.step()  # step


def written_late():
    model = DDP(Network())
    for step in steps(model, count=25):
        nudge(model.module.norm.bias, 1 if step == 21 else None)


def written_after_the_last_check():
    KEPT.append(model := DDP(Network()))
    for step in steps(model, count=9):
        nudge(model.module.norm.bias, 1 if step == 9 else None)


def temperature_outside():
    model, scale = DDP(Network()), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.05)
    train(lambda x: model(x) * scale, optimizer)


def compressed_with_two_rates():
    model = DDP(Network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1 if RANK == 2 else 0.05))


def zero_redundancy():
    model = DDP(Network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    for step in steps(model, optimizer):
        nudge(model.module.up.bias, 2 if step == 3 else None)


def hsdp():
    model = fully_shard(Network(), mesh=mesh("replicate", "shard"))
    for step in steps(model):
        nudge(model.down.weight, 3 if step == 4 else None)


def hsdp_update_skipped():
    model = fully_shard(Network(), mesh=mesh("replicate", "shard"))
    optimizer = sgd(model)
    for step in range(1, 7):
        optimizer.zero_grad()
        backward(model)
        if (RANK, step) != (1, 2):
            optimizer.step()  # step


def fsdp1_hybrid():
    model = FullyShardedDataParallel(
        Network(),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_mesh=mesh("replicate", "shard"),
        device_id=DEVICE,
    )
    train(model, torch.optim.SGD(model.parameters(), lr=0.1 if RANK == 2 else 0.05))


def replicated_dtensor():
    model = tensor_parallel(mesh("data", "tensor")["tensor"])
    for step in steps(model, seed=0):
        nudge(model.down.bias, 1 if step == 2 else None)


def shared_seed():
    train(DDP(Network()), seed=0)


def seeded_by_local_rank():
    train(DDP(Network()), seed=RANK % 2)


def shared_seed_under_fsdp():
    train(fully_shard(Network(), mesh=init_device_mesh("cpu", (SIZE,))), seed=0)


def samples():
    torch.manual_seed(0)
    return torch.randn(64, 8)


def no_sampler():
    train_on(DDP(Network()), DataLoader(samples(), 8, shuffle=True))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples())


def unsharded_stream():
    train_on(DDP(Network()), DataLoader(Stream(), 8))


def ok_sampler_and_masks():
    network = nn.Sequential(Network(), nn.BatchNorm1d(8), Network())
    network[2].up.weight = network[0].up.weight
    network.forward = lambda x, *_, **__: nn.Sequential.forward(network, x)
    model, data = DDP(network), samples()
    optimizer = torch.optim.AdamW(model.parameters())
    for step, x in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data))):
        backward(model, x, torch.arange(4) + step, mask=torch.ones(4, 4).tril())
        optimizer.step()
        with torch.no_grad():
            model(data[step : step + 4])
        model.eval()(data[step : step + 4])
        model.train()


def ok_constant_input():
    model = DDP(Network())
    optimizer = sgd(model)
    for step in range(6):
        backward(model, batch(0), torch.tensor(step), step)
        optimizer.step()


def ok_accumulation():
    model = DDP(Network())
    optimizer = sgd(model)
    for index in range(12):
        with contextlib.nullcontext() if index % 3 == 2 else model.no_sync():
            backward(model)
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def ok_closure():
    model = DDP(Network())
    accumulate_within_closures(model, sgd(model))


def ok_sharpness_aware():
    model = DDP(Network())
    optimizer = sgd(model)
    for _ in range(4):
        with model.no_sync():
            backward(model)
        saved = [each.detach().clone() for each in model.parameters()]
        for each in model.parameters():
            each.data += 0.1 * each.grad
        optimizer.zero_grad()
        backward(model)
        for each, before in zip(model.parameters(), saved, strict=True):
            each.data = before
        optimizer.step()


def average(model):
    for each in model.parameters():
        dist.all_reduce(each.data.div_(SIZE))


def ok_local_steps():
    model = DDP(Network())
    optimizer = sgd(model, momentum=0.9)
    for step in range(1, 10):
        with model.no_sync() if step % 3 else contextlib.nullcontext():
            backward(model)
        optimizer.step()
        if step % 3 == 0:
            average(model)


def ok_post_local_sgd():
    model = DDP(Network())
    state = post_localSGD_hook.PostLocalSGDState(None, pair(), start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    averager = PeriodicModelAverager(period=3, warmup_steps=2)
    train(model, PostLocalSGDOptimizer(sgd(model), averager), count=8)


def ok_diloco():
    model, outer = DDP(Network(), process_group=pair()), Network()
    outer_optimizer = sgd(outer, momentum=0.9)
    for _ in range(2):
        train(model, count=3)
        for slow, fast in zip(outer.parameters(), model.parameters(), strict=True):
            slow.grad = (slow - fast).detach()
            dist.all_reduce(slow.grad)
        outer_optimizer.step()
        model.module.load_state_dict(outer.state_dict())


def ok_ensemble_of_subgroups():
    train(DDP(Network(), process_group=pair()), seed=RANK % 2)


def ok_experts_and_shards():
    network, centres = Network(), nn.Parameter(torch.randn(8))
    DDP._set_params_and_buffers_to_ignore_for_model(network, ["up.weight", "up.bias"])
    model = DDP(network)
    train(lambda x: model(x) * centres, torch.optim.SGD([*model.parameters(), centres], lr=0.05))


def ok_join():
    KEPT.append(model := DDP(Network()))
    optimizer = sgd(model, momentum=0.9)
    for count in (2 + RANK % 2, 3 - RANK % 2, 3):
        with model.join():
            train(model, optimizer, count)


def ok_zero_redundancy():
    model = DDP(Network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def ok_generator_and_critic():
    generator, critic = DDP(Network()), DDP(Network())
    optimizers = sgd(generator), sgd(critic)
    for turn in range(8):
        critic.requires_grad_(True)
        optimizers[turn % 2].zero_grad()
        backward(critic, generator(batch()))
        optimizers[turn % 2].step()


def ok_best_weights_on_rank_0():
    KEPT.append(model := DDP(Network()))
    train(model)
    if RANK == 0:
        model.module.load_state_dict(Network().state_dict())


def ok_hsdp():
    model = Network()
    fully_shard(model.up, mesh=(grid := mesh("replicate", "shard")))
    train(fully_shard(model, mesh=grid), torch.optim.AdamW(model.parameters()))


def ok_fsdp_and_tensor_parallel():
    grid = mesh("data", "tensor")
    model = fully_shard(tensor_parallel(grid["tensor"]), mesh=grid["data"])
    train(model, torch.optim.SGD(model.parameters(), lr=0.05, foreach=False), seed=RANK // 2)


class ContextParallel(Network):
    def forward(self, x):
        own, others = x.repeat(2, 1).chunk(2)[RANK % 2], torch.empty(4, 8)
        dist.all_to_all_single(others, own.contiguous(), group=self.group)
        return super().forward(own + others)


def ok_context_parallel():
    network = ContextParallel()
    network.group = pair()
    train(fully_shard(network, mesh=init_device_mesh("cpu", (SIZE,))), seed=RANK // 2)


def ok_compiled():
    torch._dynamo.config.error_on_recompile = True
    model = torch.compile(DDP(Network()), backend="eager")
    train(model)


def ok_parameters_can_be_swapped():
    """torch refuses to swap a tensor that anything refers to, even weakly."""
    model = tensor_parallel(mesh("data", "tensor")["tensor"])
    train(model, seed=0)
    torch.manual_seed(RANK)
    train(DDP(plain := Network()))
    gc.collect()
    for each in (*model.parameters(), *plain.parameters()):
        torch.utils.swap_tensors(each, nn.Parameter(each.detach().clone()))


def without_synchronising():
    model = DDP(Network())
    train(model, count=2)  # DDP rebuilds its buckets through the host
    torch.cuda.set_sync_debug_mode("error")
    train(model)
    torch.cuda.set_sync_debug_mode("default")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        store = f"file://{os.path.abspath(name)}"
        dist.init_process_group("gloo", store, rank=RANK, world_size=SIZE)
        torch.manual_seed(RANK + 1)
        globals()[name]()
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()
