"""Looks at the recorder from inside a job of two ranks. Rank 0 prints what it saw, as JSON."""

import gc
import json
import sys
import time
import types
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.testing._internal.distributed.fake_pg
from torch.distributed.device_mesh import init_device_mesh


def graphs_and_breaks():
    def layer(x):
        x = funcol.all_reduce(x.sin(), "sum", dist.group.WORLD).cos()
        dist.all_reduce(x)
        torch._dynamo.graph_break()
        return x.mul_(2)

    graphs = []
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(5):
        handle = dist.all_reduce(torch.ones(4), async_op=True)
        compiled(torch.ones(4))
        handle.wait()
    return len(graphs), sum(torch._dynamo.utils.counters["graph_break"].values())


def keeps_nothing_alive():
    tensor = torch.ones(4)
    handle = dist.all_reduce(tensor, async_op=True)
    handle.wait()
    references = [weakref.ref(tensor), weakref.ref(handle)]
    del tensor, handle
    dist.barrier()
    deadline = time.monotonic() + 30  # Gloo's own thread lets go a moment later
    while any(each() is not None for each in references) and time.monotonic() < deadline:
        time.sleep(0.05)
        gc.collect()
    return [reference() is None for reference in references]


deep_ep = sys.modules["deep_ep"] = types.ModuleType("deep_ep")
deep_ep.Buffer = type("Buffer", (), {})
dist.init_process_group("gloo")
methods = set(vars(torch.Tensor))
seen = {"compile": graphs_and_breaks(), "freed": keeps_nothing_alive()}
seen["left_behind"] = [sorted(set(vars(torch.Tensor)) - methods), sys.gettrace() is None]
seen["ours"] = sorted({"commsan", "msgspec", "click"} & set(sys.modules))

mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
stand_in = dist.new_group(backend="fake", group_desc="stand_in")
for group in (mesh.get_group("dp"), stand_in):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=100), group)
dist.all_reduce(torch.ones(1), group=mesh.get_group("dp"))
deep_ep.Buffer()
if dist.get_rank() == 0:
    print(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
