"""Who this process is, and its communication settings. Nothing here may be a secret."""

from __future__ import annotations

import os
import re
import sys
import time
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qs, urlsplit

from ..knowledge.variables import communication_settings
from ..model.secrets import is_secret_name

_PACKAGES = {
    "megatron.core": "megatron-core",
    **{name: name for name in ("torchtitan", "deepspeed", "vllm", "sglang", "transformers")},
    **{name: name for name in ("accelerate", "lightning", "torchcomms", "jax", "cupy")},
}
_CLAIM = "COMMSAN_CLAIMED_RANK"
_PLAIN_ARGUMENT = re.compile(r"--[\w.-]+(=(\d{1,6}|true|false))?|\d{1,6}", re.IGNORECASE)


class Rendezvous(NamedTuple):
    """Which rank of which world a process is. `address` is that of the world's store."""

    rank: int
    size: int
    address: str


def claim_rank() -> bool:
    """Tell whether the variables name a rank that is not known to be a parent of this process.

    A rank's children inherit its variables, and must not be mistaken for that rank.
    """
    claim = f"{os.environ.get('MASTER_PORT')}/{os.environ.get('RANK')}"
    is_new = "LOCAL_RANK" in os.environ and os.environ.get(_CLAIM) != claim
    if is_new:
        os.environ[_CLAIM] = claim
    return is_new


def of_process() -> dict[str, object]:
    environ = os.environ
    return {
        "pid": os.getpid(),
        "clock_offset_ns": time.time_ns() - time.monotonic_ns(),
        "host": os.uname().nodename,
        "node_name": next(filter(None, map(environ.get, ("NODE_NAME", "K8S_NODE_NAME"))), ""),
        "in_pod": "KUBERNETES_SERVICE_HOST" in environ,
        "restart": _number("TORCHELASTIC_RESTART_COUNT", 0),
        "max_restarts": _number("TORCHELASTIC_MAX_RESTARTS", 0),
        "local_size": _number("LOCAL_WORLD_SIZE", 0),
    }


def rendezvous(arguments: dict[str, Any]) -> Rendezvous:
    """Return what init_process_group will use, given these arguments."""
    url = urlsplit(arguments.get("init_method") or "env://")
    query = parse_qs(url.query)
    rank, size = (
        given
        if (given := arguments.get(name)) is not None and given >= 0
        else int(query.get(name, [_number(name.upper(), -1)])[0])
        for name in ("rank", "world_size")
    )
    return Rendezvous(rank, size, _address(arguments.get("store"), url))


def _address(store: Any, url: SplitResult) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return f"{store.host}:{store.port}"
    if hasattr(store, "path") or url.scheme == "file":
        return str(getattr(store, "path", url.path))
    if url.scheme == "tcp":
        return f"{url.hostname}:{url.port}"
    return f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"


def settings() -> dict[str, object]:
    config = getattr(sys.modules.get("torch.distributed"), "config", None)
    asked = os.environ.get("TORCH_DISTRIBUTED_USE_TORCHCOMMS") == "1"
    return {
        "variables": communication_settings(os.environ),
        "versions": _versions(),
        "arguments": _arguments(),
        "wants_torchcomms": asked or bool(getattr(config, "use_torchcomms", False)),
    }


def _versions() -> dict[str, str]:
    versions = {}
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "distributed"):  # the job may have no torch, or be importing it just now
        versions["torch"] = str(torch.__version__)
        if torch.version.cuda:
            versions["cuda"] = torch.version.cuda
            if torch.distributed.is_nccl_available():
                versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()[:3]))
    for module, name in _PACKAGES.items():
        version = getattr(sys.modules.get(module), "__dict__", {}).get("__version__")
        if isinstance(version, str):
            versions[name] = version
    return versions


def _arguments() -> list[str]:
    """Keep flags and small numbers, which known bugs depend on, and no other value."""
    kept: list[str] = []
    for word in sys.argv[1:2000]:
        flag, equals, _ = word.partition("=")
        is_flag = word.startswith("--")
        is_secret = is_secret_name(flag if equals else "" if is_flag or not kept else kept[-1])
        kept.append(word if _PLAIN_ARGUMENT.fullmatch(word) and not is_secret else "_")
    return kept


def _number(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default
