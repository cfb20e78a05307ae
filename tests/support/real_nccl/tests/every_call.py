"""Makes each call that the library has."""

import sys

from real_nccl.library import Nccl, join

if sys.argv[1:] == ["one-process"]:
    nccl = Nccl()
    communicators = nccl.init_all(3)
    with nccl.group():
        for communicator in communicators:
            communicator.all_reduce(16)
    for communicator in communicators:
        communicator.destroy()
    sys.exit()

nccl, world = join("everyone")
world.all_reduce(1)
world.broadcast(2, root=1)
world.reduce(3, root=0)
world.all_gather(4)
world.reduce_scatter(5)
with nccl.group():
    world.send(6, (world.rank + 1) % world.size)
    world.recv(6, (world.rank - 1) % world.size)
with nccl.capture() as graph:
    world.all_reduce(7)
graph.replay()
graph.destroy()
pair = world.split(world.rank // 2, world.rank)
pair.all_reduce(8)
world.all_to_all(9)
pair.abort()
world.destroy()
