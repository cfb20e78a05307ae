"""Jobs on Gloo that once were harmed, or blamed wrongly. The argument names the one to run."""

import _thread
import contextlib
import faulthandler
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

LONG_ENOUGH_S = 5  # for a hang to be proven, if it could be


def pool_busy_in_c(rank):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, LONG_ENOUGH_S)
        pool.submit(dist.send, torch.ones(2), 1 - rank)
        dist.recv(torch.zeros(2), 1 - rank)


def thread_has_no_frame(rank):
    sent = SimpleQueue()
    steps = (
        partial(time.sleep, LONG_ENOUGH_S),
        partial(dist.send, torch.ones(2), 1 - rank),
        partial(sent.put, None),
    )
    _thread.start_new_thread(list, (map(partial.__call__, steps),))
    dist.recv(torch.zeros(2), 1 - rank)
    dist.barrier()
    sent.get()  # Python does not wait for such a thread


def pool_is_idle(rank):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        dist.recv(torch.zeros(2), 1 - rank)


def timeout_is_caught(rank):
    side = dist.new_group(timeout=timedelta(seconds=LONG_ENOUGH_S))
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.zeros(1), 1, group=side)
    dist.barrier()


def last_call_fails_and_is_caught(rank):
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.zeros(1), 1)
        dist.destroy_process_group()
        time.sleep(LONG_ENOUGH_S)


def timeout_is_raised_again(rank):
    try:
        dist.recv(torch.zeros(2), 1 - rank)
    except RuntimeError:
        print("giving up")
        raise


def direct_call_shifts_the_count(rank):
    dist.barrier()
    if rank == 0:
        dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([torch.ones(64)]).wait()
    else:
        dist.all_reduce(torch.ones(64))
    dist.all_reduce(torch.ones(1))


class Shadow(JoinHook):
    def main_hook(self):
        dist.all_reduce(torch.zeros(1))


class Counter(Joinable):
    join_device = torch.device("cpu")
    join_process_group = property(lambda self: dist.group.WORLD)

    def __init__(self):
        super().__init__()

    def join_hook(self, **_):
        return Shadow()


def quiet_patterns(rank):
    counter = Counter()
    with Join([counter]):
        for _ in range(3 + rank):
            Join.notify_join_context(counter)
            dist.all_reduce(torch.ones(1))
    # More tags than have lanes of their own, taken in the opposite order.
    tags = range(100) if rank else reversed(range(100))
    call = dist.irecv if rank else dist.isend
    for work in [call(torch.ones(1 + tag), 1 - rank, tag=tag) for tag in tags]:
        work.wait()


def cannot_tell(rank):
    from torch.overrides import get_overridable_functions

    seen = {"faulthandler is on": faulthandler.is_enabled()}
    with open(f"fault{rank}.txt", "w+") as log:
        faulthandler.enable(log)
        if not (pid := os.fork()):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
        os.waitpid(pid, 0)
        faulthandler.disable()
        log.seek(0)
        seen["the child left a stack"] = "Fatal" in log.read()
    for leave in (os._exit, sys.exit):
        assert pickle.loads(pickle.dumps(leave)) is leave
        assert type("Holder", (), {"leave": leave})().leave is leave
    add, work = torch.Tensor.add_, dist.all_reduce(torch.ones(8), async_op=True)
    assert torch.Tensor.add_ is add
    assert any(each is add for each in get_overridable_functions()[torch.Tensor])
    if rank == 0:
        sys.settrace(lambda *_: None)  # as under a debugger, where no line is traced
        torch.compile(lambda x: x.clone().add_(1), backend="eager")(torch.ones(2))
    work.wait()
    if rank == 0:
        whole = torch.compile(
            lambda x: torch.Tensor.add_(x + 0, 1), backend="eager", fullgraph=True
        )
        print(seen, whole(torch.ones(2)))


class InPython(dist.ProcessGroup):
    def getBackendName(self):
        return "in_python"


def surprises_then_a_mismatch(rank):
    def no_statistics(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    dist.Backend.register_backend("in_python", lambda store, at, size, _: InPython(at, size))
    dist.new_group(backend="in_python")
    # As torch's test helpers do, to run ranks as threads.
    c10d._world.__class__ = type("ThreadLocalWorld", (c10d._World,), {})
    dist.new_group([0, 1, 2])
    c10d._world.__class__ = c10d._World
    torch.cuda.is_initialized, torch.cuda.device_count = lambda: True, lambda: 1
    torch.cuda.memory_reserved = no_statistics
    time.sleep(LONG_ENOUGH_S)
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32))


def extra_call_at_the_end(rank):
    dist.all_reduce(torch.ones(1))
    if rank == 3:  # extra
        time.sleep(1)
        dist.all_reduce(torch.ones(1))


def stopped_in_a_collective(rank):
    if rank == 1:
        subprocess.Popen(["sh", "-c", f"sleep 1; kill -STOP {os.getpid()}; touch stopped"])
    while rank != 1 and not os.path.exists("stopped"):
        time.sleep(0.05)
    dist.all_reduce(torch.ones(4))


def meet_unseen():
    """A rank that leaves at once can make init_process_group fail on the others."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"joined{dist.get_rank()}", "")
    store.wait([f"joined{rank}" for rank in range(dist.get_world_size())])


def leave_after_rank_1(rank):
    """Gloo refuses a receive from a rank that has left. A barrier would be a recorded call."""
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.set("done", "")
    else:
        store.wait(["done"])


def forward(buffer):
    work = dist.irecv(buffer, 0)
    scale = {}["scale"]  # raises
    work.wait()
    return buffer * scale


def exception_is_logged(rank):
    for _ in range(4):  # after these, the call is no longer watched line by line
        message = torch.ones(4)
        (dist.irecv if rank else dist.isend)(message, 1 - rank).wait()
    if rank == 1:
        try:
            forward(torch.zeros(4))
        except KeyError:
            traceback.print_exc()
    leave_after_rank_1(rank)


def exception_is_swallowed(rank):
    if rank == 1:
        with contextlib.suppress(KeyError):
            forward(torch.zeros(4))
    leave_after_rank_1(rank)


def exception_is_not_caught(rank):
    if rank == 1:
        forward(torch.zeros(4))
    time.sleep(1)
    dist.send(torch.ones(4), 1)


def handle_is_dropped_after_a_harmless_exception(rank):
    if rank == 1:
        work = dist.irecv(torch.zeros(4), 0)
        with contextlib.suppress(KeyError):
            {}["scale"]
        del work
    leave_after_rank_1(rank)


def group_for_each_step(rank):
    for _ in range(200):
        group = dist.new_group([0, 1])
        dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()
        dist.destroy_process_group(group)


def step_as_tag(rank):
    for step in range(3000):
        dtype = torch.int32 if (rank, step) == (0, 2900) else torch.float32
        (dist.recv if rank else dist.send)(torch.ones(1, dtype=dtype), 1 - rank, tag=step)


def step_as_tag_skips_a_send(rank):
    for step in range(200):
        if (rank, step) != (0, 150):
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, tag=step)


def split_lacks_a_rank(rank):
    if rank == 1:
        time.sleep(600)
    # torch 2.13 splits only a group that is bound to an accelerator.
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda: torch.device("cpu")
    dist.ProcessGroup.bound_device_id = property(lambda _: torch.device("cpu", 0), lambda *_: None)
    options = dist.group.WORLD._get_backend(torch.device("cpu")).options
    dist.split_group(split_ranks=[[0, 1]], pg_options=options)


def shrink(rank, group=None):
    """Go on without rank 1. Gloo cannot shrink, so a new backend stands for the shrunk one."""

    def make_backend(*_):
        store = dist.PrefixStore("shrunk", c10d._get_default_store())
        return dist.ProcessGroupGloo(store, rank // 2, 2)

    c10d._validate_shrink_backend_requirements = lambda _: SimpleNamespace(shrink=make_backend)
    dist.barrier(group)
    return None if rank == 1 else dist.shrink_group([1], group)


def shrinks_the_world(rank):
    if shrink(rank):
        time.sleep(LONG_ENOUGH_S * (rank == 2))
        dist.all_reduce(torch.ones(4))


def raises_in_a_shrunk_world(rank):
    if shrink(rank):
        if rank == 2:
            raise ValueError("no such shard")
        dist.all_reduce(torch.ones(4))


def differs_in_a_shrunk_group(rank):
    if pair := shrink(rank, dist.new_group()):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32), group=pair)
    dist.barrier()


def prints_a_caught_traceback(rank):
    dist.barrier()
    try:
        {}["tracker"]
    except KeyError:
        traceback.print_exc()
    print("Training completed", flush=True)
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    meet_unseen()
    globals()[sys.argv[1]](dist.get_rank())
    if dist.is_initialized():
        dist.destroy_process_group()
