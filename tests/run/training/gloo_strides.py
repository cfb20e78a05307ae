"""Gives Gloo's operations every pair of layouts, and prints what happened and what was expected."""

import itertools
import os
import warnings

import torch
import torch.distributed as dist

from commsan.model.backends import accesses_of, traits_of
from commsan.recorder.arguments.strides import Moves

warnings.simplefilter("ignore")
dist.init_process_group("gloo")
rank = dist.get_rank()
LAYOUTS = {
    "contiguous": torch.clone,
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "gaps": lambda x: torch.zeros(*x.shape, 2)[..., 0].copy_(x),
}


def piece(of):
    return torch.arange(48.0).view(2, 2, 3, 4) + 100 * of


def pieces(*of):
    return torch.cat([piece(each) for each in of])


PAIR, TOTAL = [piece(0), piece(1)], piece(0) + piece(1)
# By operator: this rank's inputs, the outputs that it should get, and the call.
CALLS = {
    "allgather_": ([piece(rank)], PAIR, lambda i, o: dist.all_gather(o, i[0])),
    "_allgather_base_": (
        [piece(rank)],
        [pieces(0, 1)],
        lambda i, o: dist.all_gather_into_tensor(o[0], i[0]),
    ),
    "gather_": ([piece(rank)], [] if rank else PAIR, lambda i, o: dist.gather(i[0], o or None)),
    "scatter_": ([] if rank else PAIR, [piece(rank)], lambda i, o: dist.scatter(o[0], i or None)),
    "reduce_scatter_": ([piece(rank)] * 2, [TOTAL], lambda i, o: dist.reduce_scatter(o[0], i)),
    "_reduce_scatter_base_": (
        [pieces(rank, rank)],
        [TOTAL],
        lambda i, o: dist.reduce_scatter_tensor(o[0], i[0]),
    ),
    "alltoall_": ([piece(rank)] * 2, PAIR, lambda i, o: dist.all_to_all(o, i)),
    "allreduce_": ([piece(rank)], [TOTAL], lambda i, o: dist.all_reduce(o[0])),
    "allreduce_coalesced_": ([piece(rank)], [TOTAL], lambda i, o: dist.all_reduce_coalesced(o)),
    "broadcast_": ([piece(rank)], [piece(0)], lambda i, o: dist.broadcast(o[0], 0)),
}
IN_PLACE = ("allreduce_", "allreduce_coalesced_", "broadcast_")

for name, first, second, by in itertools.product(CALLS, LAYOUTS, LAYOUTS, ("rank", "side")):
    given, wanted, call = CALLS[name]
    of_inputs = LAYOUTS[second if by == "rank" and rank else first]
    of_outputs = of_inputs if by == "rank" else LAYOUTS[second]
    inputs = [of_inputs(each) for each in given]
    outputs = inputs if name in IN_PLACE else [of_outputs(0 * each) for each in wanted]
    moves = Moves(accesses_of(traits_of("gloo"), name, (2, 13)), inputs, outputs, True)
    call(inputs, outputs)
    seen = [None, None]
    is_right = all(map(torch.equal, outputs, wanted))
    dist.all_gather_object(seen, (is_right, bool(moves.flaw()), moves.fields().get("order")))
    are_right, flaws, orders = zip(*seen, strict=True)
    if rank == 0:
        is_flagged = any(flaws) or orders[0] != orders[1]
        os.write(1, f"{name} {first} {second} {by} {not all(are_right)} {is_flagged}\n".encode())
dist.destroy_process_group()
