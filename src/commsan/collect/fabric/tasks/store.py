"""The job's TCPStore: serving it, reaching it and passing messages through it."""

import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from commsan.model.probe import Launch

NEVER = timedelta(days=1)  # deadlines are kept by the process that can kill this one
_held: dict[str, Any] = {}


@cache
def connect(master: str, port: int) -> Any:
    return dist.TCPStore(master, port, timeout=NEVER) if master else dist.HashStore()


def serve(launch: Launch) -> None:
    _held["server"] = dist.TCPStore(
        "localhost", launch.port, is_master=True, timeout=NEVER, wait_for_workers=False
    )


def wait_for_port(launch: Launch, wait_s: float) -> Iterator[OSError | None]:
    deadline = time.monotonic() + wait_s
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            socket.create_connection((launch.master, launch.port), max(left_s, 1)).close()
        except OSError as error:
            yield error
            time.sleep(0.25)
        else:
            yield None
            return


def join(launch: Launch, host: str) -> Iterator[str]:
    """Yield the prefix of this probe's keys. A launcher's store may have seen earlier probes."""
    store = connect(launch.master, launch.port)
    attempt = f"commsan/{launch.attempt}"
    turn = store.add(f"{attempt}/turns/{host}/{launch.rank}", 1)
    prefix = f"{attempt}/{turn if launch.launcher_hosts_store else 0}"
    _held["store"] = dist.PrefixStore(prefix, store)
    yield prefix


def route(launch: Launch) -> Iterator[str]:
    """Yield the address that this host uses towards the master. Nothing is sent."""
    family, kind, _, _, master = socket.getaddrinfo(
        launch.master, launch.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as asker:
        asker.connect(master)
        yield asker.getsockname()[0]


def put(values: dict[str, bytes]) -> None:
    for key, value in values.items():
        _held["store"].set(key, value)
    _held["store"].add("sync", 0)  # `set` does not wait for the server


def has(key: str) -> Iterator[bool]:
    yield _held["store"].check([key])


def get(key: str, wait_s: float) -> Iterator[bytes]:
    try:
        _held["store"].wait([key], timedelta(seconds=wait_s))
    except RuntimeError as error:
        if "timeout" not in str(error).lower():
            raise
    else:
        yield _held["store"].get(key)


def post(topic: str, value: bytes) -> Iterator[int]:
    slot = _held["store"].add(topic, 1)
    put({f"{topic}/{slot}": value})
    yield slot


def collect(topic: str, count: int, wait_s: float) -> Iterator[bytes]:
    store = _held["store"]
    deadline = time.monotonic() + wait_s
    while (posted := store.add(topic, 0)) < count and time.monotonic() < deadline:
        time.sleep(0.02)
    for slot in range(1, posted + 1):
        # A rank may have died between taking its slot and filling it.
        yield from get(f"{topic}/{slot}", 2)
