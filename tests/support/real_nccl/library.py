"""Calls the real libnccl through ctypes, as PyNCCL does. Jobs import this, so it needs no torch."""

import contextlib
import ctypes
import mmap
import os
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

# In the order of ncclDataType_t and ncclRedOp_t.
DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16"),
)
OPS = ("sum", "prod", "max", "min", "avg")
EVERY_KERNEL = 1 << 60
_UNDEFINED = -(1 << 31)


class NcclError(RuntimeError):
    pass


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as far as the communicator's name, which came with 2.27."""

    _fields_ = (
        *(("size", c_size_t), ("magic", c_uint), ("version", c_uint)),
        *(("launch", c_int * 4), ("network", c_char_p), ("sharing", c_int * 2), ("name", c_char_p)),
    )

    @classmethod
    def naming(cls, name):
        if name is None:
            return None
        launch, sharing = (_UNDEFINED,) * 4, (_UNDEFINED,) * 2
        size = ctypes.sizeof(cls)
        return byref(cls(size, 0xCAFEBEEF, 22700, launch, None, sharing, name.encode()))


class Nccl:
    """libnccl in this process, with `device` (0 to 7) as the current one."""

    def __init__(self, device=0):
        self.path = os.environ["REAL_NCCL_LIBRARY"]
        self.stand_in = ctypes.CDLL(os.environ["REAL_NCCL_STAND_IN"])
        self.stand_in.stand_in_begin_capture.restype = c_void_p
        self.stand_in.stand_in_use_device(device)
        self.cdll = ctypes.CDLL(self.path)
        self.cdll.ncclGetErrorString.restype = self.cdll.ncclGetLastError.restype = c_char_p
        self.stream = c_void_p(16)
        # Kernels do nothing, so all calls can share one buffer, which is never touched.
        self._memory = mmap.mmap(-1, 1 << 26)
        self.buffer = c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self._memory)))

    def call(self, function, *arguments):
        if status := getattr(self.cdll, function)(*arguments):
            raise NcclError(f"NCCL error: {self.cdll.ncclGetErrorString(status).decode()}")

    @property
    def version(self):
        """Such as 22809, for 2.28.9."""
        self.call("ncclGetVersion", byref(code := c_int()))
        return code.value

    def unique_id(self):
        self.call("ncclGetUniqueId", byref(made := UniqueId()))
        return bytes(made)

    def shared_id(self, label, maker):
        """Return the same id to all ranks that give this label. One of them is its maker."""
        path = Path(os.environ.get("REAL_NCCL_MEETING", "."), f"{label}.id")
        if maker:
            partial = path.with_suffix(".partial")
            partial.write_bytes(self.unique_id())
            partial.replace(path)
        while not path.exists():
            time.sleep(0.005)
        return path.read_bytes()

    def init(self, size, unique_id, rank, name=None):
        handle = c_void_p()
        arguments = byref(handle), size, UniqueId.from_buffer_copy(unique_id), rank
        if name is None:
            self.call("ncclCommInitRank", *arguments)
        else:
            self.call("ncclCommInitRankConfig", *arguments, _Config.naming(name))
        return Communicator(self, handle)

    def init_all(self, count):
        """Return a communicator for each of this process's first `count` devices."""
        self.call("ncclCommInitAll", handles := (c_void_p * count)(), count, None)
        return [Communicator(self, c_void_p(handle)) for handle in handles]

    @contextlib.contextmanager
    def group(self):
        self.call("ncclGroupStart")
        try:
            yield
        finally:
            self.call("ncclGroupEnd")

    @contextlib.contextmanager
    def capture(self):
        """Capture this thread's calls in a graph."""
        try:
            yield Graph(self.stand_in, c_void_p(self.stand_in.stand_in_begin_capture()))
        finally:
            self.stand_in.stand_in_end_capture()

    def set_kernels(self, started=EVERY_KERNEL, completed=EVERY_KERNEL):
        """Say how many kernels the profiler sees start and complete, launched yet or not.

        NCCL numbers them from 1 on each channel of each communicator. By default all complete.
        """
        self.stand_in.stand_in_set_kernels(c_uint64(started), c_uint64(completed))

    def time_kernel(self, number, started_ns, completed_ns):
        """Say when a kernel runs, before it is launched. NCCL keeps the last 64 kernels' times."""
        self.stand_in.stand_in_time_kernel(*map(c_uint64, (number, started_ns, completed_ns)))


class Graph:
    def __init__(self, stand_in, handle):
        self._stand_in, self._handle = stand_in, handle

    @property
    def host_nodes(self):
        return self._stand_in.stand_in_count_host_nodes(self._handle)

    def replay(self):
        self._stand_in.stand_in_replay(self._handle)

    def destroy(self):
        """As on a GPU, a communicator cannot be destroyed while a graph holds its calls."""
        self._stand_in.stand_in_destroy_graph(self._handle)


class Communicator:
    """Counts are NCCL's: for a gather, a scatter or an all-to-all, those of one rank's part."""

    def __init__(self, nccl, handle):
        self.nccl, self.handle = nccl, handle

    @property
    def rank(self):
        return self._ask("ncclCommUserRank")

    @property
    def size(self):
        return self._ask("ncclCommCount")

    def all_reduce(self, count, dtype="float32", op="sum"):
        self._enqueue("ncclAllReduce", 2, count, dtype, OPS.index(op))

    def broadcast(self, count, root, dtype="float32"):
        self._enqueue("ncclBroadcast", 2, count, dtype, root)

    def reduce(self, count, root, dtype="float32", op="sum"):
        self._enqueue("ncclReduce", 2, count, dtype, OPS.index(op), root)

    def all_gather(self, count, dtype="float32"):
        self._enqueue("ncclAllGather", 2, count, dtype)

    def reduce_scatter(self, count, dtype="float32", op="sum"):
        self._enqueue("ncclReduceScatter", 2, count, dtype, OPS.index(op))

    def all_to_all(self, count, dtype="float32"):
        """Before 2.28, which added the function, this is a group of sends and receives."""
        if hasattr(self.nccl.cdll, "ncclAlltoAll"):
            self._enqueue("ncclAlltoAll", 2, count, dtype)
            return
        with self.nccl.group():
            for peer in range(self.size):
                self.send(count, peer, dtype)
                self.recv(count, peer, dtype)

    def send(self, count, peer, dtype="float32"):
        self._enqueue("ncclSend", 1, count, dtype, peer)

    def recv(self, count, peer, dtype="float32"):
        self._enqueue("ncclRecv", 1, count, dtype, peer)

    def split(self, color, key, name=None):
        """Return this rank's new communicator, or None for the color -1."""
        child = c_void_p()
        self.nccl.call("ncclCommSplit", self.handle, color, key, byref(child), _Config.naming(name))
        return Communicator(self.nccl, child) if child else None

    def shrink(self, without):
        """Return a communicator of the other ranks. Only they call this."""
        child = c_void_p()
        self.nccl.call(
            "ncclCommShrink", self.handle, byref(c_int(without)), 1, byref(child), None, 0
        )
        return Communicator(self.nccl, child)

    def destroy(self):
        self.nccl.call("ncclCommDestroy", self.handle)

    def abort(self):
        self.nccl.call("ncclCommAbort", self.handle)

    def _ask(self, function):
        self.nccl.call(function, self.handle, byref(answer := c_int()))
        return answer.value

    def _enqueue(self, function, buffers, count, dtype, *details):
        data = *(self.nccl.buffer,) * buffers, c_size_t(count), DTYPES.index(dtype)
        self.nccl.call(function, *data, *details, self.handle, self.nccl.stream)


def place():
    """Return this process's rank and the number of ranks, from our launcher or from torchrun."""
    prefix = "REAL_NCCL_" if "REAL_NCCL_RANK" in os.environ else ""
    return int(os.environ[f"{prefix}RANK"]), int(os.environ[f"{prefix}WORLD_SIZE"])


def join(name=None):
    """Take the device with this rank's number, and return NCCL and a communicator of all ranks."""
    rank, size = place()
    nccl = Nccl(rank)
    return nccl, nccl.init(size, nccl.shared_id("world", rank == 0), rank, name)
