"""DDP loops whose gradients are not reduced, and correct ones that look like them.

Each function that the command line names runs in a world of its own, and returns its model.
"""

import contextlib
import copy
import gc
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.body(x))

    def score(self, x):
        return self(x).log_softmax(-1)


def batch():
    return torch.randn(4, 8)


def sgd(*models):
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.05)


def update(optimizer, loss=None):
    if loss is not None:
        loss.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def through_module():
    model = DDP(Policy())
    optimizer = sgd(model)
    for _ in range(4):
        loss = model.module.score(batch())  # through_module
        update(optimizer, loss)
        dist.all_reduce(loss.detach().mean())
    return model


def through_the_old_name():
    network = Policy()
    model = DDP(network)
    optimizer = sgd(model)
    for _ in range(4):
        update(optimizer, network(batch()))  # through_the_old_name
    return model


def generator_only():
    generator, critic = DDP(nn.Linear(8, 8)), DDP(Policy())
    for_generator, for_critic = sgd(generator), sgd(critic)
    for _ in range(4):
        fake = generator.module(batch())  # generator_only
        for_critic.zero_grad()
        update(for_critic, critic(fake.detach()))
        update(for_generator, critic(fake))
    return generator


def accumulation_off_by_one():
    model = DDP(Policy())
    optimizer = sgd(model)
    for n in range(8):
        with model.no_sync() if n % 2 else contextlib.nullcontext():
            model(batch()).square().mean().backward()  # accumulation_off_by_one
        if n % 2:
            update(optimizer)
    return model


def converted_after_wrapping():
    model = DDP(Policy())  # converted_after_wrapping
    optimizer = sgd(model.double().float())
    for _ in range(4):
        update(optimizer, model(batch()))
    return model


def unfrozen_after_wrapping():
    network = Policy()
    network.body.requires_grad_(False)
    model = DDP(network)  # unfrozen_after_wrapping
    optimizer = sgd(model)
    for n in range(4):
        network.body.requires_grad_(n >= 2)
        update(optimizer, model(batch()))
    return model


def head_replaced():
    model = DDP(Policy(), find_unused_parameters=True)  # head_replaced
    model.module.head = nn.Linear(8, 2)
    optimizer = sgd(model)
    for _ in range(4):
        update(optimizer, model(batch()))
    return model


def functional_gradients():
    model = DDP(Policy())
    optimizer, parameters = sgd(model), list(model.parameters())
    for _ in range(4):
        found = torch.autograd.grad(model(batch()).sum(), parameters)  # functional_gradients
        for parameter, gradient in zip(parameters, found, strict=True):
            parameter.grad = gradient
        update(optimizer)
    return model


def ok_accumulation():
    model = DDP(Policy(), gradient_as_bucket_view=True)
    optimizer = sgd(model)
    for n in range(8):
        model.require_backward_grad_sync = n % 2 == 1
        model(batch()).square().mean().backward()
        if n % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return model


def ok_two_forward_passes():
    model = DDP(Policy())
    optimizer = sgd(model)
    for _ in range(4):
        first = model(batch())
        with model.no_sync():
            second = model(batch())
        update(optimizer, first + second + model.module.score(batch()))
    return model


def ok_gan():
    generator, critic = DDP(nn.Linear(8, 8)), DDP(Policy(), static_graph=True)
    for_generator, for_critic = sgd(generator), sgd(critic)
    for _ in range(4):
        fake = generator(batch())
        for_critic.zero_grad()
        update(for_critic, critic(fake.detach()))
        update(for_generator, critic.module(fake))
    return nn.ModuleList([generator, critic])


def ok_tasks_in_turn():
    models = nn.ModuleList([DDP(Policy()), DDP(Policy())])
    optimizer = sgd(models)
    for n in range(4):
        models[n % 2](batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return models


def ok_two_optimizers():
    model = DDP(Policy())
    for_body, for_head = sgd(model.module.body), sgd(model.module.head)
    for _ in range(4):
        loss = model(batch()).square().mean()
        torch.autograd.grad(loss, model.module.head.weight, retain_graph=True)
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, model.module.head.weight)
        update(for_body)
        update(for_head)
    return model


def ok_reduced_by_hand():
    model = DDP(Policy())
    optimizer = sgd(model)
    for _ in range(4):
        model.module(batch()).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        update(optimizer)
    return model


def ok_compressed_by_hand():
    model = DDP(Policy())
    optimizer = sgd(model)
    for _ in range(4):
        with model.no_sync():
            model(batch()).square().mean().backward()
        for parameter in model.parameters():
            kept = parameter.grad.view(-1)[:20].clone()
            dist.all_reduce(kept)
            parameter.grad.zero_().view(-1)[:20] = kept
        update(optimizer)
    return model


def ok_local_sgd():
    model = DDP(Policy())
    optimizer = sgd(model)
    for n in range(1, 61):
        with model.no_sync():
            update(optimizer, model(batch()))
        for parameter in model.parameters() if n % 30 == 0 else ():
            dist.all_reduce(parameter.data.div_(dist.get_world_size()))
    return model


def ok_post_local_sgd():
    model = DDP(Policy())
    alone, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(
        None, alone, 1, post_local_gradient_allreduce=False
    )
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(2, warmup_steps=1))
    for _ in range(4):
        update(optimizer, model(batch()))
    return model


def ok_ignored_experts():
    network = Policy()
    DDP._set_params_and_buffers_to_ignore_for_model(network, ["head.weight", "head.bias"])
    model = DDP(network)
    optimizer = sgd(model)
    for _ in range(4):
        update(optimizer, model(batch()))
    return model.module.body


def ok_join_and_zero():
    model = DDP(Policy())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05)
    with Join([model, optimizer]):
        for _ in range(3 + dist.get_rank()):
            update(optimizer, model(batch()))
    return model


def ok_copy_adapts():
    model = DDP(Policy())
    optimizer = sgd(model)
    for _ in range(4):
        adapted = copy.deepcopy(model.module)
        update(sgd(adapted), adapted(batch()))
        update(optimizer, model(batch()))
    return model


for name in sys.argv[1:]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{os.path.abspath(name)}", rank=rank, world_size=size)
    torch.manual_seed(rank)
    total = sum(each.sum().item() for each in globals()[name]().parameters())
    os.write(1, f"{name} {total!r}\n".encode())
    gc.collect()  # torch can deadlock when DDP outlives its group
    dist.barrier()
    dist.destroy_process_group()
