"""CUDA IPC as a custom all-reduce uses it: one process exports a buffer, another writes to it.

The calls go to the driver, which is what `cudaIpcGetMemHandle` and its kin wrap, because the
driver's library has the same name whichever CUDA runtime torch was built with.
"""

import ctypes
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

from commsan.collect.fabric.tasks.group import own_gpu
from commsan.model.probe import Memory

_SIZE = 1 << 20
_BEFORE, _AFTER = 0x5A, 0xC3
_RANGE_START_ADDR = 11
_LAZY_ENABLE_PEER_ACCESS = 1
_Pointer = ctypes.c_uint64
_held: dict[str, Any] = {}


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        reason = (text.value or b"error %d" % status).decode()
        raise RuntimeError(f"{function.removesuffix('_v2')}: {reason}")


def _use(gpu: int) -> None:
    torch.cuda.set_device(gpu)
    torch.cuda.synchronize()  # makes the device's context current


def _fill(address: int, value: int) -> None:
    _call("cuMemsetD8_v2", _Pointer(address), ctypes.c_ubyte(value), ctypes.c_size_t(_SIZE))
    _call("cuCtxSynchronize")


def _expect(address: int, value: int, complaint: str) -> None:
    copy = ctypes.create_string_buffer(_SIZE)
    _call("cuMemcpyDtoH_v2", copy, _Pointer(address), ctypes.c_size_t(_SIZE))
    if copy.raw != bytes([value]) * _SIZE:
        raise RuntimeError(complaint)


def _allocate(memory: Memory) -> int:
    if memory == "plain":
        pointer = _Pointer()
        _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(_SIZE))
        return pointer.value

    def two_buffers() -> list[Any]:
        # The second lies at an offset in the allocator's block, as a job's buffers do.
        return [torch.zeros(_SIZE, dtype=torch.uint8, device="cuda") for _ in range(2)]

    if memory == "graph":
        _held["graph"] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(_held["graph"]):
            _held["buffers"] = two_buffers()
        _held["graph"].replay()
    else:
        _held["buffers"] = two_buffers()
    torch.cuda.synchronize()
    return int(_held["buffers"][1].data_ptr())


def torch_handle_bytes(local_rank: int) -> Iterator[int]:
    _use(own_gpu(local_rank))
    _held["shared"] = torch.zeros(_SIZE, dtype=torch.uint8, device="cuda")
    events = f"cuda.shm.*.{os.getpid():x}.*"
    earlier = set(Path("/dev/shm").glob(events))
    shared = _held["shared"].untyped_storage()._share_cuda_()
    yield len(shared[1])
    # Sharing made these, and only an orderly exit would remove them.
    Path("/dev/shm", shared[4].decode().lstrip("/")).unlink(missing_ok=True)
    for event in set(Path("/dev/shm").glob(events)) - earlier:
        event.unlink(missing_ok=True)


def export(local_rank: int, memory: Memory) -> Iterator[tuple[bytes, int]]:
    """Yield the handle of the block that holds a new buffer, and the buffer's offset."""
    _use(own_gpu(local_rank))
    address = _held["address"] = _allocate(memory)
    _fill(address, _BEFORE)
    base, handle = _Pointer(), _Handle()
    _call("cuPointerGetAttribute", ctypes.byref(base), _RANGE_START_ADDR, _Pointer(address))
    _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
    yield bytes(handle), address - base.value


def write(local_rank: int, handle: bytes, offset: int) -> Iterator[bool]:
    """Write from the next GPU that has peer access, or else the same. Yield if it was another."""
    owner, gpus = own_gpu(local_rank), torch.cuda.device_count()
    others = ((owner + step) % gpus for step in range(1, gpus))
    gpu = next((gpu for gpu in others if torch.cuda.can_device_access_peer(gpu, owner)), owner)
    yield gpu != owner
    _use(gpu)
    base = _Pointer()
    opened = _Handle.from_buffer_copy(handle)
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(base), opened, _LAZY_ENABLE_PEER_ACCESS)
    _expect(base.value + offset, _BEFORE, "the importer read other data than the exporter wrote")
    _fill(base.value + offset, _AFTER)
    _call("cuIpcCloseMemHandle", base)


def verify() -> None:
    _expect(_held["address"], _AFTER, "what the importer wrote did not reach the exporter")
