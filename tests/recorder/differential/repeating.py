"""Takes each native path over and over, and prints what has grown: repeating.py ROUNDS"""

import contextlib
import gc
import json
import sys

import torch
import torch.distributed as dist
from inside_recorder import native_calls, recorder_module

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
world, value, layer = dist.group.WORLD, torch.ones(2), torch.nn.Linear(2, 2)
layer(value).sum().backward()
failing = dist.new_group()  # a barrier would raise its errors again
operators = torch.ops._c10d_functional


def play(rounds):
    for _ in range(rounds):
        dist.all_reduce(value)
        dist.all_reduce(layer.bias.grad)
        first = dist.all_gather([torch.ones(2)], value, async_op=True)
        dist.broadcast(torch.ones(2), 0, async_op=True).wait(dist.default_pg_timeout)
        first.wait()
        dist.all_reduce(torch.ones(2), async_op=True).get_future().wait()
        dist.all_reduce(torch.ones(2), async_op=True)
        operators.wait_tensor(operators.all_reduce(value, "sum", world.group_name))
        with contextlib.suppress(RuntimeError):
            dist.all_gather([torch.ones(3)], value)
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(value, dist.ReduceOp.BAND, failing, async_op=True).wait()
        dist.barrier()


def measure():
    gc.collect()
    known, journal = recorder_module("known_calls"), recorder_module("session").session.journal
    shared = [None, True, False, (), world, value, layer.bias.grad, journal, journal.ring._memory]
    shared += recorder_module("thread_state").thread_states.values()
    shared += [*known.known_sites.values(), *known.known_calls.values()]
    shared += [call.signature for call in known.known_calls.values()]
    with open("/proc/self/status") as status:
        heap_kib = next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))
    return {
        "calls": native_calls(),
        "blocks": sys.getallocatedblocks(),
        "references": sum(map(sys.getrefcount, shared)),
        "heap_kib": heap_kib,
    }


measured = []
for rounds in (500, int(sys.argv[1])):
    play(rounds)
    measured.append(measure())
print(json.dumps({name: measured[1][name] - measured[0][name] for name in measured[0]}))
dist.destroy_process_group()
