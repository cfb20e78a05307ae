"""Jobs that reach NCCL through CuPy or JAX, without torch: other_callers.py FUNCTION PORT"""

import os
import pickle
import sys
import time
from pathlib import Path

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def cupy_job(odd_one_out=None):
    import cupy
    from cupy.cuda import nccl

    if RANK == 0:
        Path("draft").write_bytes(pickle.dumps(nccl.get_unique_id()))
        Path("draft").rename("id")
    while not Path("id").exists():
        time.sleep(0.05)
    world = nccl.NcclCommunicator(SIZE, pickle.loads(Path("id").read_bytes()), RANK)
    value, stream = cupy.ones(16, "float32"), cupy.cuda.Stream.null
    buffers = value.data.ptr, value.data.ptr, value.size, nccl.NCCL_FLOAT32
    for step in range(3):
        if odd_one_out and (RANK, step) == (2, 2):
            odd_one_out(lambda: world.broadcast(*buffers, 0, stream.ptr))  # broadcast
        else:
            world.allReduce(*buffers, nccl.NCCL_SUM, stream.ptr)
        stream.synchronize()
    os.write(1, f"result {value.get().sum()}\n".encode())
    world.destroy()


def cupy_other_collective():
    cupy_job(lambda broadcast: broadcast())


def cupy_absent():
    cupy_job(lambda _: time.sleep(600))


def jax_job(absent=None):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the ranks share the GPU
    import jax

    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(address, SIZE, RANK, [0], coordinator_bind_address=address)
    total = jax.pmap(lambda x: jax.lax.psum(x, "ranks"), "ranks")
    value = jax.numpy.ones((1, 16))
    for step in range(3):
        if (RANK, step) == (absent, 2):
            time.sleep(600)
        value = total(value).block_until_ready()
    os.write(1, f"result {value.addressable_data(0).sum()}\n".encode())


def jax_absent():
    jax_job(absent=2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
