"""Calls that serve modules and parameters, one world for each scenario named on the command line.

The scenarios whose names begin with `ok_` are correct.
"""

import copy
import gc
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Mixture(nn.Module):
    def __init__(self, widths=(6, 6, 6)):
        super().__init__()
        self.embed = nn.Linear(6, 6)
        self.experts = nn.ModuleList(Block() if w == 6 else nn.Linear(6, 6) for w in widths)

    def forward(self, x, idle=None):
        x = self.embed(x)
        for number, expert in enumerate(self.experts):
            if number == idle:  # skips
                continue
            x = x + expert(x)
        return x


class Heads(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(6, 6) for name in names})

    def forward(self, x):
        return sum(head(x) for head in self.heads.values())


def mesh():
    return init_device_mesh("cpu", (SIZE,))


def train(model, crossed_at=None, after_backward=lambda: None):
    """At one step, the last rank leaves out another expert than the rest."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 5):
        idle = (int(RANK == SIZE - 1),) if step == crossed_at else ()
        model(torch.ones(6, 6), *idle).square().mean().backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded(model, with_root=True):
    everyone = mesh()
    for part in (*model.experts, *[model] * with_root):
        fully_shard(part, mesh=everyone)
    return model


def wrapped(model):
    options = {"device_id": torch.device("cpu")}
    model.experts = nn.ModuleList(FullyShardedDataParallel(e, **options) for e in model.experts)
    return FullyShardedDataParallel(model, **options)


def split(model):
    plan = {"experts.*.up": ColwiseParallel(), "experts.*.down": RowwiseParallel()}
    return parallelize_module(model, mesh(), plan)


def average_gradients(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad.data)


def fsdp2_experts():
    train(sharded(Mixture()), crossed_at=3)


def fsdp2_experts_without_root():
    train(sharded(Mixture(), with_root=False), crossed_at=1)


def fsdp2_actor_and_reference():
    actor, reference = sharded(Mixture()), sharded(Mixture())
    with torch.no_grad():
        for model in (reference, actor) if RANK == SIZE - 1 else (actor, reference):
            model(torch.ones(6, 6))


def fsdp1_experts():
    train(wrapped(Mixture()), crossed_at=2)


def tensor_parallel_experts():
    train(split(Mixture()), crossed_at=4)


def dtensors_saved_in_another_order():
    model = split(Mixture()).eval()
    weights = model.state_dict()
    names = ["experts.0.up.weight", "experts.2.up.weight"]
    for name in names[::-1] if RANK == SIZE - 1 else names:
        weights[name].full_tensor()


def gradients_of_other_experts():
    model = Mixture()
    train(model, crossed_at=2, after_backward=lambda: average_gradients(model))


def ddp_parameters_in_another_order():
    train(DDP(Heads(["text", "image"] if RANK == SIZE - 1 else ["image", "text"])))


def ddp_models_in_another_order():
    models = [DDP(Block()), DDP(Block())]
    for model in models[::-1] if RANK == SIZE - 1 else models:
        model(torch.ones(6, 6)).sum().backward()


def ok_fsdp2_with_prefetch_and_one_rank_checkpointing():
    model = Mixture()
    if RANK == 0:
        model.experts[1].up = checkpoint_wrapper(model.experts[1].up)
        model.experts = nn.ModuleList(model.experts)
    sharded(model).experts[0].set_modules_to_forward_prefetch([model.experts[1]])
    train(model)


def ok_fsdp2_after_a_spare_model_on_one_rank():
    everyone = mesh()
    if RANK == 0:
        fully_shard(Block(), mesh=everyone)
    for model in [fully_shard(Block(), mesh=everyone) for _ in range(2)]:
        train(model)


def ok_fsdp1():
    train(wrapped(Mixture()))


def ok_ddp_buckets_and_buffers():
    layers = nn.Linear(6, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Linear(600, 6)
    model = DDP(nn.Sequential(*layers), bucket_cap_mb=1)
    train(copy.deepcopy(model))


def ok_ddp_buckets_of_one_size():
    layers = (nn.Linear(6, 6, bias=False) for _ in range(3))
    model = DDP(nn.Sequential(*layers), bucket_cap_mb=1e-4)
    for _ in range(3):
        train(model)


def ok_ddp_with_other_names_and_a_hook():
    model = DDP(Heads([f"first_{RANK}", f"second_{RANK}"]))
    model.register_comm_hook(None, fp16_compress_hook)
    train(model)


def ok_ddp_ignores_the_heads_in_another_order():
    model = nn.Sequential(Block(), Heads(["text", "image"] if RANK else ["image", "text"]))
    own = [f"1.{name}" for name, _ in model[1].named_parameters()]
    DDP._set_params_and_buffers_to_ignore_for_model(model, own)
    train(DDP(model))


def ok_ddp_join():
    model = DDP(nn.Sequential(Block(), nn.BatchNorm1d(6)))
    with model.join():
        for _ in range(2 + 2 * RANK):
            model(torch.ones(6, 6)).sum().backward()


def ok_tied_embeddings():
    """Each stage holds the whole model, and uses its own end of it."""
    model = Heads(["embedding", "output"])
    weight = model.heads["output" if RANK else "embedding"].weight
    train(model, after_backward=lambda: dist.all_reduce(weight.grad))


def ok_one_weight_under_two_names():
    """Only some ranks have passed the weight to a call before."""
    model, pair = Heads(["embedding", "output"]), dist.new_group([0, 1])
    model.heads["output"].weight = model.heads["embedding"].weight
    if RANK < 2:
        dist.broadcast(next(model.parameters()).data, src=0, group=pair)
    train(model, after_backward=lambda: average_gradients(model))


def ok_scripted_and_lazy_modules():
    model = nn.Sequential(torch.jit.script(nn.Linear(6, 6)), nn.LazyLinear(6)).eval()
    dist.all_reduce(torch.ones(6))
    train(model, after_backward=lambda: average_gradients(model))


def ok_student_takes_the_teachers_weights():
    model = Heads(["teacher", "student"])
    for parameter in model.heads["student" if RANK else "teacher"].parameters():
        dist.broadcast(parameter.data, src=0)


def ok_zeros_for_missing_gradients():
    def average():
        for each in model.parameters():
            dist.all_reduce(torch.zeros_like(each) if each.grad is None else each.grad)

    model = Mixture()
    train(model, crossed_at=2, after_backward=average)


def ok_sequence_parallel_compiled_whole():
    """Blocks share one compiled graph, which has no break, as they would without the recorder."""
    graphs = []
    model, everyone = nn.Sequential(Block(), Block()), mesh()
    for block in model:
        gather = PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Replicate())
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel(output_layouts=Shard(0))}
        parallelize_module(parallelize_module(block, everyone, plan), everyone, gather)
    train(model)
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    run = lambda block, x: block(x) * len(list(block.parameters()))  # noqa: E731
    for block in model:
        torch.compile(run, backend=backend, fullgraph=True)(block, torch.ones(6, 6)).sum().item()
    assert len(graphs) == 1


def hangs_after_fsdp2_units_of_two_sizes():
    train(sharded(Mixture((6, 1, 6))), crossed_at=2)


warnings.simplefilter("ignore")
for name in sys.argv[1:]:
    backend = "nccl" if os.environ.get("NCCL_STAND_IN") else "gloo"
    dist.init_process_group(backend, f"file://{os.path.abspath(name)}", rank=RANK, world_size=SIZE)
    torch.manual_seed(0)
    globals()[name]()
    gc.collect()  # torch can deadlock when DDP outlives its group
    dist.barrier()
    dist.destroy_process_group()
