"""Messages between the ranks, through the job's own store.

The store is reached by a different route than the backend's traffic, so a rank whose links are
broken can still say so.
"""

import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from commsan.collect.fabric.workers import Worker
from commsan.model.probe import Launch, RendezvousError

T = TypeVar("T")
GRACE_S = 10  # for a busy store to answer


class StoreChannel:
    """Sends and awaits typed messages. Raises `RendezvousError` where the store is lost."""

    def __init__(
        self, launch: Launch, host: str, new_worker: Callable[[], Worker], timeout_s: float
    ) -> None:
        self._answer_s = max(GRACE_S, timeout_s)
        self._client = new_worker()
        if launch.master and launch.rank == 0 and not launch.launcher_hosts_store:
            served = new_worker().run("store.serve", launch, timeout_s=self._answer_s)
            if served.failure:
                raise RendezvousError("port", served.failure.text)
        deadline = time.monotonic() + timeout_s
        if launch.master:
            self._wait_for_port(launch, deadline)
        joined = self._client.run("store.join", launch, host, timeout_s=self._answer_s)
        if joined.failure:
            raise RendezvousError("store", "what listens there does not answer as a store")
        self.prefix: str = joined.items[0]

    def put(self, values: dict[str, object]) -> None:
        self._ask("put", {key: msgspec.json.encode(value) for key, value in values.items()})

    def has(self, key: str) -> bool:
        return bool(self._ask("has", key)[0])

    def get(self, key: str, kind: type[T], wait_s: float) -> T | None:
        found = self._ask("get", key, wait_s, wait_s=wait_s)
        return msgspec.json.decode(found[0], type=kind) if found else None

    def post(self, topic: str, value: object) -> int:
        """Add to a topic, and return how many posts it then has."""
        return int(self._ask("post", topic, msgspec.json.encode(value))[0])

    def collect(self, topic: str, kind: type[T], count: int, wait_s: float) -> list[T]:
        """Return a topic's posts, once there are `count` or the time is up."""
        posts = self._ask("collect", topic, count, wait_s, wait_s=wait_s)
        try:
            return [msgspec.json.decode(post, type=kind) for post in posts]
        except msgspec.DecodeError as error:
            detail = f"a rank runs another version of commsan: {error}"
            raise RendezvousError("lost", detail) from None

    def _ask(self, task: str, *arguments: object, wait_s: float = 0) -> list[Any]:
        result = self._client.run(f"store.{task}", *arguments, timeout_s=wait_s + self._answer_s)
        if result.failure:
            raise RendezvousError("lost", result.failure.text or "the store stopped answering")
        return result.items

    def _wait_for_port(self, launch: Launch, deadline: float) -> None:
        """Wait for the port to open. A plain socket tells why it does not, unlike torch."""
        left_s = deadline - time.monotonic()
        tried = self._client.run("store.wait_for_port", launch, left_s, timeout_s=left_s + 2)
        if tried.failure or tried.items[-1]:
            last = tried.items[-1] if tried.items else TimeoutError("timed out")
            reason = (last.strerror or str(last)).lower()
            raise RendezvousError("name" if isinstance(last, socket.gaierror) else "store", reason)
