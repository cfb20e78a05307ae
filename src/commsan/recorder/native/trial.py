"""The program that a new library must record correctly before any job gets it.

It runs as a script in the job's Python, under the recorder: trial.py ROUNDS PATH...
"""

import sys


def main(rounds: int) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    from_cpp, world = torch.ops._c10d_functional, dist.group.WORLD.group_name
    for _ in range(rounds):
        dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(2), 0, async_op=True).wait()
        result = from_cpp.wait_tensor(from_cpp.all_reduce(torch.ones(3), "sum", world))
        if result.tolist() != [1, 1, 1]:
            sys.exit(f"a sum came out as {result.tolist()}")
    dist.destroy_process_group()
    print(sys.modules["_commsan.recorder.native.hot_path"].calls())


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    main(int(sys.argv[1]))
