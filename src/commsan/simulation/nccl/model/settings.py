"""The two generations of torch's NCCL backend, and the variables that a rank reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Generation:
    name: str
    # Flight Recorder is filled by torch's generic hook, rather than by the backend's watchdog.
    uses_hook: bool
    watchdog_period_s: float
    # A group connects as it is made, even without device_id.
    always_binds_device: bool
    # In a group that connects lazily, unbatched messages get a communicator for each peer.
    has_peer_communicators: bool
    # Blocking calls, and messages in a batch, return a handle rather than None.
    always_returns_handle: bool


NCCL = Generation(
    "nccl",
    uses_hook=False,
    watchdog_period_s=0.1,
    always_binds_device=False,
    has_peer_communicators=True,
    always_returns_handle=False,
)
NCCL2 = Generation(
    "nccl2",
    uses_hook=True,
    watchdog_period_s=1.0,
    always_binds_device=True,
    has_peer_communicators=False,
    always_returns_handle=True,
)
GENERATIONS = {generation.name: generation for generation in (NCCL, NCCL2)}


@dataclass(frozen=True)
class Settings:
    generation: Generation
    buffer_size: int = 2000
    blocking_wait: bool = False
    ends_process_on_timeout: bool = True
    dump_prefix: str = ""  # where a timeout dumps Flight Recorder, if it does
    connect_s: float = 0.0  # how long connecting takes once all parties have come
    eager_bytes: int = 65536  # a send up to this size can finish before it is received
    # The device starts nothing for this long, unless the host blocks first. It lets a test rely on
    # work being in flight just after its issue, as it is on a GPU, however slow the host is.
    lag_s: float = 0.0

    @classmethod
    def read(cls, generation: Generation, environ: Mapping[str, str]) -> Settings:
        def first(*names: str, default: object) -> str:
            return next((environ[name] for name in names if environ.get(name)), str(default))

        def is_on(name: str, default: bool = False) -> bool:
            return first(name, default=default).lower() in ("1", "y", "yes", "t", "true")

        size = first("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", default=2000)
        prefix = first("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE", default="")
        dumps = f"TORCH_{'FR' if generation.uses_hook else 'NCCL'}_DUMP_ON_TIMEOUT"
        handling = first("TORCH_NCCL_ASYNC_ERROR_HANDLING", default=3)
        return cls(
            generation,
            buffer_size=max(int(size), 0),
            blocking_wait=is_on("TORCH_NCCL_BLOCKING_WAIT"),
            ends_process_on_timeout=handling in ("1", "3"),
            dump_prefix=prefix if is_on(dumps, True) else "",
            connect_s=float(first("NCCL_STAND_IN_CONNECT_S", default=cls.connect_s)),
            eager_bytes=int(first("NCCL_STAND_IN_EAGER_BYTES", default=cls.eager_bytes)),
            lag_s=float(first("NCCL_STAND_IN_LAG_S", default=cls.lag_s)),
        )
