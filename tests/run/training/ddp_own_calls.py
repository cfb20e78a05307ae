"""Misused buffers, losses and samplers, and correct code that looks like them.

Each function that the command line names runs on every rank, and returns whether its result is
right. A comment with its name marks the line that a finding must lead with.
"""

import gc
import os
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import all_gather as gather_all
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

warnings.simplefilter("ignore")
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


def matrix(of):
    return torch.arange(12.0).view(4, 3) + 100 * of


def images(of, count=2):
    return torch.arange(count * 24.0).view(count, 2, 3, 4) + 100 * of


def by_columns(tensor):
    return tensor.t().contiguous().t()


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


TOTAL = matrix(0) + matrix(1)


# Strides.


def layout_column():
    table = matrix(rank)
    dist.broadcast(table[:, 0], src=0)  # layout_column
    return table[:, 0].equal(matrix(0)[:, 0])


def layout_later_step():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for step in range(1, 10):
        weight.sum().backward()
        table = matrix(rank)
        part = table[:, :2] if step >= 7 else table[:, :2].clone()
        dist.all_reduce(part, async_op=True).wait()  # layout_later_step
        optimizer.step()
    return part.equal(TOTAL[:, :2])


def layout_expanded():
    rows = (torch.arange(12.0) * (1 - rank))[:3].expand(4, 3) if rank == 0 else torch.zeros(4, 3)
    dist.broadcast(rows, src=0)  # layout_expanded
    return rows.equal(torch.arange(3.0).expand(4, 3))


def layout_transposed_root():
    weights = by_columns(matrix(0)) if rank == 0 else torch.empty(4, 3)
    dist.broadcast(weights, src=0)  # layout_transposed_root
    return weights.equal(matrix(0))


def layout_channels_last_on_one():
    batch = channels_last(images(rank)) if rank else images(rank)
    dist.all_reduce(batch)  # layout_channels_last_on_one
    return batch.equal(images(0) + images(1))


def layout_scattered_columns():
    mine, table = torch.empty(4), matrix(0)
    columns = [table[:, 0], table[:, 1]] if rank == 0 else None
    dist.scatter(mine, columns)  # layout_scattered_columns
    return mine.equal(table[:, rank])


def layout_exchanged():
    output = torch.empty(2, 2, 3, 4)
    dist.all_to_all_single(output, channels_last(images(rank)))  # layout_exchanged
    return output.equal(torch.stack([images(0)[rank], images(1)[rank]]))


def layout_gathered_on_nccl():
    output = torch.empty(4, 2, 3, 4)
    dist.all_gather_into_tensor(output, channels_last(images(rank)))  # layout_gathered_on_nccl
    return output.equal(torch.cat([images(0), images(1)]))


def layout_sent_on_nccl():
    received = torch.empty(4, 3)
    if rank == 0:
        dist.send(by_columns(matrix(0)), 1)  # layout_sent_on_nccl
        return True
    dist.recv(received, 0)
    return received.equal(matrix(0))


def ok_same_strides_everywhere():
    batch = channels_last(images(rank))
    dist.all_reduce(batch)
    return batch.equal(images(0) + images(1))


def ok_exchange_in_one_order():
    batch = channels_last(images(rank))
    output = torch.empty_like(batch)
    dist.all_to_all_single(output, batch)
    return output.equal(torch.stack([images(0)[rank], images(1)[rank]]))


def ok_strides_of_single_rows():
    row = torch.ones(3, 1).t() if rank else torch.ones(1, 3)
    dist.all_reduce(row)
    table = matrix(rank)
    dist.all_reduce(table[1:3])
    return row.sum() == 6 and table[1:3].equal(TOTAL[1:3])


def ok_refused():
    try:
        dist.send(matrix(0)[:, 0], 1 - rank)
    except (RuntimeError, ValueError):
        return True


def ok_transposed_everywhere_on_gloo():
    weights = by_columns(matrix(rank))
    dist.all_reduce(weights)
    return weights.equal(TOTAL)


def ok_copied_on_gloo():
    table = torch.zeros(4, 2)
    dist.all_gather(list(table.unbind(1)), matrix(rank)[:, 0])
    output = torch.empty(8, 3)
    dist.all_gather_into_tensor(output, by_columns(matrix(rank)) if rank else matrix(rank))
    return table[:, 1].equal(matrix(1)[:, 0]) and output.equal(torch.cat([matrix(0), matrix(1)]))


def ok_functional_collective():
    return functional.all_reduce(matrix(rank)[:, 0], "sum", dist.group.WORLD).equal(TOTAL[:, 0])


# Aliases.


def aliased_list():
    slots = [torch.empty(4, 3)] * world
    dist.all_gather(slots, matrix(rank))  # aliased_list
    return all(slots[n].equal(matrix(n)) for n in range(world))


def aliased_slices():
    flat = torch.empty(24)
    slots = [flat[n : n + 12] for n in range(world)]
    dist.gather(matrix(rank).view(12), slots if rank == 0 else None)  # aliased_slices
    return rank or all(slots[n].equal(matrix(n).view(12)) for n in range(world))


def aliased_rows():
    slots = list(torch.empty(3).expand(world, 3))
    dist.all_gather(slots, matrix(rank)[0])  # aliased_rows
    return all(slots[n].equal(matrix(n)[0]) for n in range(world))


def aliased_exchange():
    results = []
    for _ in range(20):  # it is a race
        tokens = matrix(rank)
        dist.all_to_all_single(tokens, tokens)  # aliased_exchange
        results.append(tokens.equal(torch.cat([matrix(n).chunk(2)[rank] for n in range(2)])))
    return all(results)


def aliased_receives_on_nccl():
    halo = torch.empty(4, 3)
    ops = [dist.P2POp(dist.isend, matrix(n), 1 - rank) for n in range(2)]
    ops += [dist.P2POp(dist.irecv, halo, 1 - rank) for _ in range(2)]
    for work in dist.batch_isend_irecv(ops):  # aliased_receives_on_nccl
        work.wait()
    return halo.equal(matrix(0)) and halo.equal(matrix(1))


def ok_own_slice():
    whole = torch.cat([matrix(rank)] * world)
    dist.all_gather_into_tensor(whole, whole.chunk(world)[rank])
    is_gathered = whole.equal(torch.cat([matrix(0), matrix(1)]))
    mine = whole.chunk(world)[rank]
    dist.reduce_scatter_tensor(mine, whole)
    return is_gathered and mine.equal(2 * matrix(rank))


def ok_own_entry():
    slots = [matrix(rank) for _ in range(world)]
    dist.all_gather(slots, slots[rank])
    return slots[1 - rank].equal(matrix(1 - rank))


def ok_one_input_for_all():
    slots = [torch.empty(4, 3) for _ in range(world)]
    dist.all_to_all(slots, [matrix(rank)] * world)
    dist.all_gather([torch.empty(0)] * world, torch.empty(0))
    return slots[1].equal(matrix(1))


def ok_receives_in_turn():
    halo, total = torch.empty(4, 3), 0
    for n in range(2):
        ops = [dist.P2POp(dist.isend, matrix(n), 1 - rank), dist.P2POp(dist.irecv, halo, 1 - rank)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        total = total + halo
    return total.equal(TOTAL)


# Temporaries.


def discarded_contiguous():
    partial = by_columns(matrix(rank))
    dist.all_reduce(partial.contiguous())  # discarded_contiguous
    return partial.equal(TOTAL)


def discarded_gradient():
    layers = [nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2).bfloat16()]
    for parameter in nn.ModuleList(layers).parameters():
        parameter.grad = torch.full_like(parameter, rank)
        dist.all_reduce(parameter.grad.float(), op=dist.ReduceOp.MAX)  # discarded_gradient
    return layers[2].bias.grad[0] == 1


def discarded_quotient():
    loss = nn.Parameter(matrix(rank)).sum()
    dist.all_reduce(tensor=loss / world)  # discarded_quotient
    return loss == TOTAL.sum() / world


def discarded_async_on_gloo():
    table = matrix(rank)
    work = dist.broadcast(table.clone(), 0, async_op=True)  # discarded_async_on_gloo
    work.wait()
    return table.equal(matrix(0))


def discarded_rows():
    table = matrix(rank)
    dist.all_reduce(table[[0, 2]])  # discarded_rows
    return table[0].equal(TOTAL[0])


def discarded_view_of_copy():
    table = matrix(rank)
    dist.all_reduce(table.double().view(-1))  # discarded_view_of_copy
    return table.equal(TOTAL)


def discarded_number():
    correct = 3 + rank
    dist.all_reduce(torch.tensor([correct]))  # discarded_number
    return correct == 7


def discarded_outputs():
    slots = [torch.zeros(4, 3).half() for _ in range(world)]
    dist.all_gather([slot.float() for slot in slots], matrix(rank))  # discarded_outputs
    return slots[1].equal(matrix(1).half())


def discarded_received():
    table = matrix(rank).half()
    if rank == 0:
        dist.send(table.float(), 1)
    else:
        dist.recv(table.float(), 0)  # discarded_received
    return table.equal(matrix(0).half())


def discarded_in_batch_on_gloo():
    table = matrix(rank).half()
    ops = [
        dist.P2POp(dist.isend, matrix(rank), 1 - rank),
        dist.P2POp(dist.irecv, table.float(), 1 - rank),  # discarded_in_batch_on_gloo
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return table.equal(matrix(1 - rank).half())


def discarded_variable():
    def average(tensor):
        tensor = tensor.clone()  # discarded_variable
        dist.all_reduce(tensor)
        tensor /= world

    table = matrix(rank)
    average(table)
    return table.equal(TOTAL / world)


def total_in_place(tensor):
    dist.all_reduce(tensor)


def discarded_through_helper():
    table = matrix(rank)
    total_in_place(table.double())  # discarded_through_helper
    return table.equal(TOTAL)


def ok_conversions_that_copy_nothing():
    table, other, third = matrix(rank).clone(), matrix(rank).clone(), matrix(rank).clone()
    dist.all_reduce(table.contiguous())
    dist.all_reduce(other.float().to(TOTAL.device), async_op=True).wait()
    total_in_place(third.contiguous())
    slots = [torch.empty(4, 3) for _ in range(world)]
    same = [slot.contiguous() for slot in slots]
    dist.all_gather(same, table)
    return all(each.equal(TOTAL) for each in (table, other, third, *slots))


def ok_gradient_that_only_torch_holds():
    weight = nn.Parameter(torch.ones(4, 3))
    (weight * matrix(rank)).sum().backward()
    dist.all_reduce(weight.grad.float())
    dist.all_reduce(weight.grad.data.contiguous())
    return weight.grad.equal(2 * TOTAL)


def ok_views_of_live_memory():
    table = matrix(rank)
    dist.all_reduce(table[0])
    dist.all_reduce(table[1].detach().float())
    dist.all_reduce(table[2:].reshape(-1))
    return table.equal(TOTAL)


def ok_memory_of_numpy_on_gloo():
    array = matrix(rank).numpy()
    dist.all_reduce(torch.as_tensor(array).float())
    return (array == TOTAL.numpy()).all()


def ok_no_result_wanted():
    dist.all_reduce(torch.zeros(1))
    dist.all_reduce(torch.ones(4).float() * rank)
    dist.all_reduce(torch.tensor([1.0]).to(TOTAL.device))
    dist.all_reduce(torch.tensor([rank]))
    dist.all_reduce(matrix(rank))
    token = torch.ones(1) + 1
    dist.all_reduce(token)
    return True


def ok_sides_that_only_give():
    table = matrix(rank)
    if rank == 0:
        dist.broadcast(table.clone(), 0)
        dist.reduce(table, 0)
    else:
        dist.broadcast(table, 0)
        dist.reduce(table / 2, 0)
    return table.equal(matrix(0) * (1 if rank else 1.5))


def ok_result_of_the_future():
    table = matrix(rank)
    work = dist.all_reduce(table.double(), async_op=True)
    work.wait()
    return work.get_future().wait()[0].equal(TOTAL.double())


def ok_copy_is_read():
    table, seen = matrix(rank), []
    copy = table.clone()
    for _ in range(2):
        seen.append(copy.sum().item())
        dist.all_reduce(copy)
    dist.all_reduce(named := table.clone())
    return seen[1] == TOTAL.sum() and named.equal(TOTAL)


# Gradients. Each compares with one process that is given the whole batch.


def has_right_gradient(loss_of_rank, loss_of_batch, wrap=DDP):
    torch.manual_seed(0)
    layer, batch = nn.Linear(4, 6), torch.randn(world, 8, 4)
    (right,) = torch.autograd.grad(loss_of_batch(layer(batch)), layer.weight)
    model = wrap(layer)
    loss = loss_of_rank(model(batch[rank]))
    loss.backward()
    return torch.allclose(layer.weight.grad, right, atol=1e-4)


def mean_square(features):
    return features.square().mean()


def squared_mean(features):
    return features.flatten(0, -2).mean(0).square().sum()


def similarity(features):
    rows = features.flatten(0, -2)
    return (rows @ rows.t()).square().mean()


def autograd_statistics():
    def loss(features):
        centre = features.mean(0) / world
        dist.all_reduce(centre)  # autograd_statistics
        return centre.square().sum()

    return has_right_gradient(loss, squared_mean)


def autograd_divided_twice():
    def loss(features):
        value = mean_square(features)
        dist.all_reduce(value)  # autograd_divided_twice
        value /= world
        return value

    return has_right_gradient(loss, mean_square)


def autograd_divided_by_the_total():
    def loss(features):
        total, count = features.square().sum(), torch.tensor(features.numel())
        dist.all_reduce(total)  # autograd_divided_by_the_total
        dist.all_reduce(count)
        return total / count

    return has_right_gradient(loss, mean_square)


def autograd_gathered_list():
    def gathered(features):
        slots = [torch.empty_like(features) for _ in range(world)]
        gather_all(slots, features)  # autograd_gathered_list
        return torch.cat(slots)

    return has_right_gradient(lambda mine: mean_square(mine @ gathered(mine).t()), similarity)


def autograd_gathered_on_nccl():
    def loss(features):
        everything = torch.empty(8 * world, 6)
        dist.all_gather_into_tensor(everything, features)  # autograd_gathered_on_nccl
        return mean_square(features @ everything.t())

    return has_right_gradient(loss, similarity)


class Dispatch(nn.Module):
    def forward(self, tokens):
        routed = torch.empty_like(tokens)
        dist.all_to_all_single(routed, tokens)  # autograd_exchanged
        return {"loss": mean_square(routed) + 0 * tokens.sum(), "count": len(routed)}


def autograd_exchanged():
    def loss(tokens):
        outputs = Dispatch()(tokens)
        return outputs["loss"]

    return has_right_gradient(loss, mean_square)


def ok_loss_reduced_for_logging():
    def loss(features):
        value = mean_square(features)
        copy = value.clone()
        dist.all_reduce(copy)
        dist.all_reduce(value)
        assert value.item() / world == copy.item() / world
        return value

    return has_right_gradient(loss, mean_square)


def ok_division_is_undone():
    def loss(features):
        total, count = features.square().sum(), torch.tensor(features.numel())
        dist.all_reduce(total)
        dist.all_reduce(count)
        return total / count * world

    return has_right_gradient(loss, mean_square)


def ok_part_reduced_after_use():
    def loss(features):
        centre = features.mean(0)
        value = mean_square(features) + 0 * centre.sum().exp()
        dist.all_reduce(centre)
        return value

    return has_right_gradient(loss, mean_square)


def ok_accumulated_batches():
    def loss(features, accumulation=2):
        value = 2 * mean_square(features)
        dist.all_reduce(value)
        return value / accumulation

    return has_right_gradient(loss, mean_square)


class Total(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        tensor = tensor.clone()
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(context, gradient):
        return Total.apply(gradient)


def ok_own_function():
    return has_right_gradient(lambda f: (Total.apply(f.mean(0)) / 2).square().sum(), squared_mean)


def ok_differentiable_collective():
    def loss(features):
        return similarity(torch.cat(differentiable.all_gather(features)))

    return has_right_gradient(loss, similarity)


def ok_gather_puts_its_own_back():
    def loss(features):
        slots = [torch.empty_like(features) for _ in range(world)]
        dist.all_gather(slots, features)
        slots[rank] = features
        return world * similarity(torch.cat(slots))

    return has_right_gradient(loss, similarity)


def ok_gather_for_metrics():
    def step(features):
        slots, whole = [torch.empty_like(features) for _ in range(world)], torch.empty(8, 6)
        dist.all_gather(slots, features.softmax(1))
        dist.all_to_all_single(whole, features)
        with torch.no_grad():
            centre = features.mean(0)
            dist.all_reduce(centre)
        scale = torch.cat(slots).sum().item() / 16
        return scale * mean_square(features), torch.cat(slots).max() + whole.max()

    def loss(features):
        value, highest = step(features)
        assert highest > 0
        return value

    return has_right_gradient(loss, mean_square)


def ok_gradient_passed_on_by_hand():
    torch.manual_seed(0)
    layer, batch = nn.Linear(4, 6), torch.randn(world, 8, 4)
    (right,) = torch.autograd.grad(similarity(layer(batch)), layer.weight)
    features = layer(batch[rank])
    slots = [torch.empty_like(features) for _ in range(world)]
    dist.all_gather(slots, features)
    whole = torch.stack(slots).requires_grad_()
    similarity(whole).backward()
    features.backward(whole.grad[rank])
    dist.all_reduce(layer.weight.grad)
    return torch.allclose(layer.weight.grad, right, atol=1e-4)


# Samplers. Each tells whether its epochs had different orders.

SAMPLES = torch.arange(32.0)
WEIGHT = nn.Parameter(torch.ones(1))


def train_on(loader, limit=None):
    order = []
    for batch in loader:
        (WEIGHT * batch).sum().backward()
        order += batch.tolist()
        if len(order) == limit:
            break
    return tuple(order)


def sampler_plain():
    loader = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES))  # sampler_plain
    return train_on(loader) != train_on(loader)


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def sampler_with_workers():
    batches = BatchSampler(Reversed(SAMPLES), 4, drop_last=True)  # sampler_with_workers
    loader = DataLoader(SAMPLES, batch_sampler=batches, num_workers=1, persistent_workers=True)
    return len({train_on(loader, limit=8) for _ in range(3)}) == 3


def sampler_other_is_told():
    training = DistributedSampler(SAMPLES)  # sampler_other_is_told
    validation, orders = DistributedSampler(SAMPLES), set()
    for epoch in range(2):
        validation.set_epoch(epoch)
        orders.add(train_on(DataLoader(SAMPLES, 4, sampler=training)))
    return len(orders) == 2


def ok_told_each_epoch():
    loader, orders = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES)), set()
    validation = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES))
    (WEIGHT * next(iter(loader))).sum().backward()
    list(loader)  # as on resuming
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        orders.add(train_on(loader))
        list(validation)
    return len(orders) == 3


def ok_not_shuffled():
    loader = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES, shuffle=False))
    return train_on(loader) == train_on(loader)


def ok_new_seeds():
    samplers = [DistributedSampler(SAMPLES, seed=seed) for seed in range(2)]
    orders = {train_on(DataLoader(SAMPLES, 4, sampler=sampler)) for sampler in samplers}
    samplers[0].seed = 2
    return train_on(DataLoader(SAMPLES, 4, sampler=samplers[0])) not in orders


class Advancing(DistributedSampler):
    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


def ok_advances_itself():
    loader = DataLoader(SAMPLES, 4, sampler=Advancing(SAMPLES))
    return train_on(loader) != train_on(loader)


def ok_warm_up_and_one_epoch():
    loader = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES))
    train_on(loader, limit=12)
    return len(train_on(loader)) == 16


for name in sys.argv[1:]:
    os.write(1, f"{name} {bool(globals()[name]())}\n".encode())
    gc.collect()  # torch can deadlock when DDP outlives its group
    dist.barrier()
dist.destroy_process_group()
