"""Correct jobs on TorchComms: correct_jobs.py FUNCTION...

Each rank writes what the functions return to a file, which must not depend on the recorder.
"""

import contextlib
import copy
import gc
import json
import os
import pickle
import sys
import time
import weakref
from datetime import timedelta
from pathlib import Path

import like_ncclx
import torch
import torch.distributed as dist
import torchcomms
from torchcomms import ReduceOp
from torchcomms.device_mesh import init_device_mesh

CPU, RANK, SIZE = torch.device("cpu"), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def own(length=2):
    return torch.arange(float(length)) + RANK


def blanks(lengths):
    return [torch.zeros(length) for length in lengths]


def every_call():
    comm, results = torchcomms.new_comm("gloo", CPU, name="every_call"), []
    even, uneven = [2] * SIZE, range(1, SIZE + 1)
    at_root = (lambda tensors: tensors) if RANK == 1 else (lambda tensors: [])
    for is_async in (False, True):
        calls = [
            (comm.all_reduce, own(), ReduceOp.AVG),
            (comm.broadcast, own(), 1),
            (comm.all_gather, blanks(even), own()),
            (comm.all_gather_v, blanks(uneven), own(RANK + 1)),
            (comm.all_gather_single, torch.zeros(2 * SIZE), own()),
            (comm.reduce_scatter, torch.zeros(2), [own() for _ in even], ReduceOp.MAX),
            (comm.reduce_scatter_single, torch.zeros(2), own(2 * SIZE), ReduceOp.SUM),
            (comm.all_to_all, blanks(even), [own() for _ in even]),
            (comm.all_to_all_single, torch.zeros(2 * SIZE), own(2 * SIZE)),
            (
                *(comm.all_to_all_v_single, torch.zeros((RANK + 1) * SIZE), own(sum(uneven))),
                *([RANK + 1] * SIZE, list(uneven)),
            ),
            (comm.scatter, torch.zeros(2), at_root([own(), *blanks(even[1:])]), 1),
            (comm.gather, at_root(blanks(even)), own(), 1),
            (comm.gather_single, torch.zeros(2 * SIZE if RANK == 1 else 0), own(), 1),
            (comm.reduce_scatter_v, torch.zeros(RANK + 1), [*map(own, uneven)], ReduceOp.SUM),
            (comm.recv, torch.zeros(2), RANK - 1) if RANK % 2 else (comm.send, own(), RANK + 1),
        ]
        for method, output, *rest in calls:
            method(output, *rest, async_op=is_async).wait()
            results.append(output)
        comm.reduce(tensor=own(), root=1, op=ReduceOp.SUM, async_op=is_async).wait()
        comm.barrier(is_async).wait()
        batch, received = comm.batch_op_create(), torch.zeros(2)
        batch.send(own(), NEXT)
        batch.recv(received, PREVIOUS)
        batch.issue(is_async).wait()
        results.append(received)
    objects = [None] * SIZE
    torchcomms.objcol.all_gather_object(comm, objects, "x" * RANK)
    comm.finalize()
    return results, objects


def handles():
    comm, polled, dropped = torchcomms.new_comm("gloo", CPU, name="handles"), own(), own()
    handle = comm.all_reduce(polled, ReduceOp.SUM, True)
    while not handle.is_completed():
        pass
    handle.wait()
    comm.all_reduce(dropped, ReduceOp.SUM, True)  # freeing the handle waits for it
    tensor = own()
    handle = comm.all_reduce(tensor, ReduceOp.SUM, True)
    handle.wait()
    comm.finalize()
    references = [weakref.ref(each) for each in (comm, handle, tensor)]
    del comm, handle, tensor
    gc.collect()
    return polled, dropped, [reference() is None for reference in references]


def refusals():
    """Only one rank makes them, and they must not put it out of step."""
    errors = []

    def attempt(call, *args):
        try:
            call(*args)
        except (TypeError, RuntimeError, ImportError) as error:
            errors.append(type(error).__name__)

    if RANK == 0:
        attempt(torchcomms.new_comm, "not_built", CPU, "refusals")
        attempt(torchcomms.new_comm, "gloo")
    comm, tensor = torchcomms.new_comm("gloo", CPU, name="refusals"), own()
    if RANK == 0:
        attempt(comm.all_reduce, torch.ones(2, 2).t(), ReduceOp.SUM, False)
        attempt(comm.all_reduce, tensor, dist.ReduceOp.SUM, False)
        attempt(comm.all_reduce, "text", ReduceOp.SUM, False)
        attempt(comm.all_reduce, tensor, ReduceOp.SUM)
        attempt(comm.broadcast, tensor, SIZE, False)
        attempt(comm.broadcast, tensor, "first", False)
        attempt(comm.broadcast, tensor, 0.0, False)
        attempt(comm.broadcast, tensor, [0], False)
        attempt(comm.split, [1], "others")
        attempt(comm.split, [0, SIZE], "too_many")
        attempt(comm.split, None, "none")
    comm.all_reduce(tensor, ReduceOp.SUM, False)
    comm.finalize()
    attempt(comm.barrier, False)
    return errors, tensor


def splits():
    comm = torchcomms.new_comm("gloo", CPU, name="splits", timeout=timedelta(seconds=700))
    results = []
    for length in (1, 2):  # two of the same name and ranks, at the same time
        backwards = comm.split(list(range(SIZE))[::-1], "backwards", timeout=timedelta(seconds=800))
        pair = backwards.split([0, 1] if backwards.get_rank() < 2 else [2, 3], "pair")
        results.append((pair, own(length + RANK // 2), backwards))
    for pair, tensor, backwards in results:
        pair.broadcast(tensor, 0, False)
        pair.finalize()
        backwards.finalize()
    if some := comm.split([0, 3] if RANK in (0, 3) else [], "some"):
        some.barrier(False)
    comm.finalize()
    return [tensor for _, tensor, _ in results]


def classes_and_hooks():
    class Work(torchcomms.TorchWork):
        def wait(self):
            return super().wait()

    comm, seen = torchcomms.new_comm("gloo", CPU, name="hooks"), []
    comm.get_backend_impl()  # Gloo's has no methods, so this is no gap
    comm.register_pre_hook(lambda name, number, args: seen.append(name.name))
    comm.register_post_hook(lambda number, args: seen.append(type(args).__name__))
    handle = torchcomms.TorchComm.all_reduce(copy.deepcopy(comm), own(), ReduceOp.SUM, True)
    handle.wait()
    comm.finalize()
    return [
        *(seen, type(comm) is torchcomms.TorchComm, isinstance(handle, torchcomms.TorchWork)),
        issubclass(Work, torchcomms.TorchWork),
        pickle.loads(pickle.dumps(torchcomms.TorchComm)) is torchcomms.TorchComm,
        torchcomms.new_comm is torchcomms.device_mesh.new_comm,
        *(torchcomms.new_comm.__name__, torchcomms.new_comm.__doc__, comm.all_reduce.__doc__),
    ]


def compiled():
    comm, graphs = torchcomms.new_comm("gloo", CPU, name="compiled"), []
    total = ReduceOp.SUM  # dynamo cannot look it up

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def layer(x):
        x = x.sin()
        comm.all_reduce(x, total, False)
        x = x.cos()
        comm.all_reduce(x, total, True).wait()
        return x * 2

    results = [layer(own()) for _ in range(3)]
    comm.finalize()
    return results, len(graphs)


def in_one_graph():
    """Under TORCHCOMMS_PATCH_FOR_COMPILE, which makes operators of the methods."""
    comm = torchcomms.new_comm("gloo", CPU, name="in_one_graph")

    def layer(x):
        x = x.sin()
        comm.all_reduce(x, ReduceOp.SUM, async_op=False)
        return x * 2

    fast = torch.compile(layer, backend="aot_eager", fullgraph=True) if RANK else layer
    results = [fast(own()) for _ in range(3)]
    comm.finalize()
    return results


def mesh():
    from torch.distributed.fsdp import fully_shard

    world = torchcomms.new_comm("gloo", CPU, name="world")
    rows = world.split([RANK % 2, RANK % 2 + 2], "rows")
    columns = world.split([RANK // 2 * 2, RANK // 2 * 2 + 1], "columns")
    grid = init_device_mesh((rows, columns), ("dp", "tp"), world)
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(4, 4), mesh=grid["dp"])
    for _ in range(3):
        model(own(4)).sum().backward()
    results = [model.weight.grad.full_tensor()]
    for _ in range(20):  # enough for the native recorder to take the calls through torch
        tensor, gathered, tp = own(), blanks([2, 2]), grid.get_group("tp")
        if RANK % 2:
            columns.all_reduce(tensor, ReduceOp.SUM, False)
            columns.all_gather(gathered, own(), True).wait()
            columns.recv(tensor, 0, False)
            columns.barrier(False)
        else:
            dist.all_reduce(tensor, group=tp)
            dist.all_gather(gathered, own(), tp, async_op=True).wait()
            dist.send(tensor, RANK + 1, tp, tag=7)
            dist.barrier(tp)
    received = torch.zeros(2)
    messages = [dist.P2POp(dist.isend, own(), NEXT), dist.P2POp(dist.irecv, received, PREVIOUS)]
    for handle in dist.batch_isend_irecv(messages):
        handle.wait()
    dist.destroy_process_group()
    return [*results, tensor, gathered, received]


def init():
    dist.init_process_group("gloo")
    # A rank that ends at once can make that call fail on the others.
    Path(f"joined{RANK}").touch()
    while len(list(Path().glob("joined*"))) < SIZE:
        time.sleep(0.01)


def init_in_between():
    comm, tensor = torchcomms.new_comm("gloo", CPU, name="early"), own()
    handle = comm.all_reduce(tensor, ReduceOp.SUM, True)
    dist.init_process_group("gloo")
    handle.wait()
    dist.all_reduce(tensor)
    dist.destroy_process_group()
    comm.all_reduce(tensor, ReduceOp.SUM, False)
    comm.finalize()
    return tensor


def through_torch():
    """Under TORCH_DISTRIBUTED_USE_TORCHCOMMS."""
    dist.init_process_group("gloo")
    tensor, pair = own(), dist.new_group([0, 1], group_desc="pair")
    for group in (dist.group.WORLD, pair)[: 2 if RANK < 2 else 1]:
        if RANK == 1:
            group._get_backend(CPU).get_comm().all_reduce(tensor, ReduceOp.SUM, False)
        else:
            dist.all_reduce(tensor, group=group)
    dist.group.WORLD._get_backend(CPU)._set_default_timeout(timedelta(seconds=900))
    dist.barrier()
    dist.destroy_process_group()
    return tensor


def nccls_splits():
    """Each rank names its part as it likes, and those that are left out make the call too."""
    world = like_ncclx.connect()
    for ranks in ([0, 1], [3, 2, 1]):
        if part := world.split(ranks if RANK in ranks else [], f"part_of_{RANK}"):
            part.all_reduce(own(), ReduceOp.SUM, True).wait()
            part.finalize()
    world.finalize()


def outlives_its_world():
    comm = torchcomms.new_comm("gloo", CPU, name="lasting")
    for attempt in range(2):
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(str(attempt), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        comm.barrier(False)
        dist.barrier()
        dist.destroy_process_group()
    comm.finalize()


def ignored_timeout():
    """Calls through a mesh have neither the communicator's timeout nor this one."""
    comm = torchcomms.new_comm("gloo", CPU, name="world", timeout=timedelta(seconds=10))
    group = init_device_mesh((comm,), ("dp",)).get_group("dp")
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    time.sleep(12 * RANK)
    dist.all_reduce(own(), group=group)
    comm.finalize()


def window():
    comm = torchcomms.new_comm("gloo", CPU, name="window")
    comm.barrier(False)  # so that none leaves while another still connects
    with contextlib.suppress(RuntimeError):  # Gloo has none
        comm.new_window()
    comm.finalize()


def device_transport():
    comm = torchcomms.new_comm("gloo", CPU, name="transport")
    comm.barrier(False)  # so that none leaves while another still connects
    with contextlib.suppress(RuntimeError):  # Gloo has none
        comm.get_device_transport()
    comm.finalize()


def backend_object():
    world = like_ncclx.connect()
    world.get_backend_impl()
    world.finalize()


def ranks_of_its_own():
    os.environ.update(TORCHCOMM_RANK="0", TORCHCOMM_SIZE="1")
    hints, tensor = {"persistent_store": "true"}, own(1 + RANK)
    comm = torchcomms.new_comm("gloo", CPU, name="alone", store=dist.HashStore(), hints=hints)
    comm.all_reduce(tensor, ReduceOp.SUM, False)
    comm.finalize()
    return tensor


def renumbered():
    os.environ.update(TORCHCOMM_RANK=str(-RANK % SIZE), TORCHCOMM_SIZE=str(SIZE))
    comm, tensor = torchcomms.new_comm("gloo", CPU, name="renumbered"), own()
    comm.broadcast(tensor, 1, False)
    comm.barrier(False)  # or one receiver could leave while the other is still connecting
    comm.finalize()
    return tensor


returned = {name: globals()[name]() for name in sys.argv[1:]}
Path(f"rank{RANK}.json").write_text(json.dumps(returned, default=torch.Tensor.tolist))
