"""Correct code that would notice the recorder's checks on training. It fails if it does."""

import gc
import inspect
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel as DDP

touched = []


class GatheringDict(OrderedDict):
    """DeepSpeed's ZeRO 3 all-gathers a parameter here."""

    def __getitem__(self, key):
        touched.append(key)
        return super().__getitem__(key)


class GatheringTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        touched.append(function)
        return super().__torch_function__(function, types, args, kwargs)


def parameters_that_gather_themselves():
    model = nn.Linear(7, 7)
    model.bias = nn.Parameter(torch.ones(7).as_subclass(GatheringTensor))
    model._parameters = GatheringDict(model._parameters)
    model.eval()
    touched.clear()
    dist.all_reduce(torch.ones(7))
    assert not touched, touched


def shapes_that_are_not_numbers():
    model = nn.Module()
    model.ragged = nn.Parameter(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
    model.eval()
    dist.all_reduce(torch.ones(2))
    mesh = init_device_mesh("cpu", (2,))

    def gathered(shard):
        return DTensor.from_local(shard, mesh, [Shard(0)]).full_tensor()

    make_fx(gathered, tracing_mode="symbolic")(torch.ones(4, 3))


def an_offloaded_divisor():
    total, divisor = nn.Linear(4, 4)(torch.ones(4)).sum(), torch.tensor(2)
    dist.all_reduce(total)
    loss = total / divisor
    divisor.untyped_storage().resize_(0)

    def reload(gradient):
        divisor.untyped_storage().resize_(divisor.element_size())
        divisor.data.fill_(2)

    loss.register_hook(reload)
    loss.backward()


def a_wrapper_on_every_call():
    """After a step around DDP, the recorder wraps the same method for one pass."""
    model = DDP(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model.module(torch.ones(4)).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    inner = nn.Module._call_impl
    print("searching:", hasattr(inner, "__wrapped__"))
    own = nn.Module._call_impl = lambda *args, **kwargs: inner(*args, **kwargs)
    model(torch.ones(4)).sum().backward()
    assert nn.Module._call_impl is own


engine, passes = torch.autograd._engine_run_backward, []
torch.autograd._engine_run_backward = lambda *a, **k: passes.append(1) or engine(*a, **k)
dist.init_process_group("gloo")
assert "device_ids" in inspect.getfullargspec(DDP.__init__).args
a_wrapper_on_every_call()
parameters_that_gather_themselves()
an_offloaded_divisor()
shapes_that_are_not_numbers()
assert len(passes) == 3
gc.collect()  # torch can deadlock when DDP outlives its group
dist.destroy_process_group()
