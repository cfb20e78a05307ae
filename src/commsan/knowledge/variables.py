"""The variables that NCCL, torch, Gloo and CUDA read. `variables.tsv` has one on each line.

The recorder loads this into the job, so it imports only the standard library.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from ..model.secrets import MASK, is_secret_name, mask

NCCL_VARIABLES = "https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/env.html"
CUDA_VARIABLES = "https://docs.nvidia.com/cuda/cuda-c-programming-guide/index.html#env-vars"
_C10D = "https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d"
TORCH_VARIABLES = f"{_C10D}/ProcessGroupNCCL.hpp"
# For each reader: its name in prose, the package whose version counts, and a public source.
_READERS = {
    "nccl": ("NCCL", "nccl", NCCL_VARIABLES),
    "torch": ("torch", "torch", TORCH_VARIABLES),
    "gloo": ("Gloo", "torch", f"{_C10D}/GlooDeviceFactory.cpp"),
    "cuda": ("CUDA", "cuda", CUDA_VARIABLES),
}

OUR_PLUGINS_FOLDER = re.compile(r"nccl-plugin-[0-9a-f]{32}")
_COMMUNICATION = re.compile(
    r"(NCCL|RCCL|GLOO|TORCH_(NCCL|GLOO|FR|DIST|DISTRIBUTED|INCLUDE)|PYTORCH_\w*ALLOC|FI|UCX)_"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)$"
    r"|NVIDIA_PYTORCH_VERSION$|RDMAV_FORK_SAFE$"
)
# Other software reads these, and our rules or `probe` need their values.
_NEEDED_BY_RULES = (
    *("FI_PROVIDER", "FI_EFA_USE_DEVICE_RDMA", "FI_EFA_FORK_SAFE", "RDMAV_FORK_SAFE"),
    *("UCX_NET_DEVICES", "NVIDIA_PYTORCH_VERSION"),
)

# Names that belong to plugins, vendors' forks, images and build systems.
FOREIGN = re.compile(
    r"NCCL_(FASTRAK|GPUDIRECT\w*|TCPX\w*|SHIMNET|GIB|SHARP|UCX|OFI|PLUGIN|MSCCL\w*|CTRAN|NCCLX"
    r"|INSPECTOR|PROFILE|PROFILER|TUNER|TESTS?|DYNAMIC|USE_SNAP|SPCX|IBEXT|NET_PLUGIN|TELEMETRY"
    r"|VERSION|HOME|ROOT|DIR|PATH|PREFIX|LIB\w*|INC\w*|SO|STATIC|TAG|BRANCH|COMMIT|PACKAGE)(_|$)"
    r"|TORCH_[A-MO-Z]CCL_|PYTORCH_(HIP|MUSA|[NX]PU|MLU)_"
    r"|NCCL_WORK_FIFO_DEPTH$"  # NGC images go on setting it
)

# The last releases that the table covers. A later one may take words that it does not list.
COVERED = {"nccl": (2, 32), "torch": (2, 16)}

# Wrong names that are too far from the right one for a search by spelling.
MISNOMERS = {
    "NCCL_BUFFER_SIZE": "NCCL_BUFFSIZE",
    "NCCL_DEBUG_LEVEL": "NCCL_DEBUG",
    "NCCL_LOG_LEVEL": "NCCL_DEBUG",
    "CUDA_MAX_CONNECTIONS": "CUDA_DEVICE_MAX_CONNECTIONS",
}

# Timeouts that people expect NCCL or torch to read. Some frameworks do, so they are never typos.
UNREAD_TIMEOUTS = (
    "NCCL_TIMEOUT",
    "NCCL_TIMEOUT_MS",
    "NCCL_TIMEOUT_S",
    "NCCL_TIMEOUT_SEC",
    "NCCL_SOCKET_TIMEOUT",
    "TORCH_NCCL_TIMEOUT",
    "GLOO_TIMEOUT",
)

ALLOCATOR_SWITCHES = (
    "expandable_segments",
    "release_lock_on_cudamalloc",
    "pinned_use_cuda_host_register",
    "pinned_use_background_threads",
    "graph_capture_record_stream_reuse",
)
ALLOCATOR_OPTIONS = (
    *ALLOCATOR_SWITCHES,
    "backend",
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "large_segment_size_mb",
    "garbage_collection_threshold",
    "roundup_power2_divisions",
    "pinned_num_register_threads",
)

# What a number outside its range does, where more is known than that it is outside.
OUT_OF_RANGE = {
    "NCCL_IB_TIMEOUT": (
        "It is an exponent (4.096 microseconds times 2^n). 0 and values above 31 are documented "
        "as waiting for ever, so a dead link hangs the job instead of failing it.",
        "Set NCCL_IB_TIMEOUT=22 (17 s for each try), or remove it.",
    ),
    "NCCL_IB_RETRY_CNT": (
        "InfiniBand keeps the count in three bits, so a larger one gives no more retries.",
        "Set NCCL_IB_RETRY_CNT=7, or remove it: 7 is the default.",
    ),
}

# The table's last column, for versions and for the network that NCCL says it uses.
_AGREEMENT_OF_SOFTWARE = {
    "must": ("torch", "nccl", "rccl", "network"),
    "should": ("vllm", "deepspeed", "megatron-core", "aws-ofi-nccl"),
}


class Variable(NamedTuple):
    """A row of variables.tsv."""

    name: str
    reader: str
    package: str
    source: str
    kind: str
    allowed: tuple[str, ...]  # the ends of an integer's range, or the accepted words
    first: str  # the versions that read it; empty where there is no known bound
    last: str
    successor: str
    agreement: str  # whether all ranks "must" or "should" have the same value; empty if neither


@cache
def known_variables() -> dict[str, Variable]:
    table = {}
    for line in Path(__file__).with_suffix(".tsv").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            name, reader, form, *rest = (field.strip("-") for field in line.split("\t"))
            kind, *allowed = form.split()
            table[name] = Variable(name, *_READERS[reader], kind, tuple(allowed), *rest)
    return table


@cache
def settings_that_agree(level: Literal["must", "should"]) -> frozenset[str]:
    """Return the variables and packages that must, or should, be the same on every rank."""
    variables = (name for name, each in known_variables().items() if each.agreement == level)
    return frozenset((*variables, *_AGREEMENT_OF_SOFTWARE[level]))


def communication_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Return what may be recorded of an environment."""
    names = sorted(name for name in environ if name.isascii() and _COMMUNICATION.match(name))
    # Where NCCL is to find our plugin is no setting of the job's.
    own = (name for name in names if not OUR_PLUGINS_FOLDER.search(environ[name]))
    return known_values_only({name: environ[name] for name in own})


def known_values_only(variables: Mapping[str, str]) -> dict[str, str]:
    """Keep each name. Nobody can tell what an unknown variable holds, so its value is `MASK`."""
    return {name: mask(value) if _is_harmless(name) else MASK for name, value in variables.items()}


def _is_harmless(name: str) -> bool:
    return (name in known_variables() or name in _NEEDED_BY_RULES) and not is_secret_name(name)
