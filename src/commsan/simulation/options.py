"""What a dry run tells the job's processes, through one variable in their environment."""

from __future__ import annotations

import functools
import json
import os
from typing import NamedTuple

VARIABLE = "COMMSAN_DRY_RUN"
REAL_BYTES = 32 << 10
USUAL_GPUS_PER_NODE = 8
GPU_NAME, GPU_BYTES = "NVIDIA H100 80GB HBM3", 80 << 30


class Options(NamedTuple):
    gpus_per_node: int | None = None  # only if the user has stated it
    real_bytes: int = REAL_BYTES  # the largest floating-point tensor that is really computed
    test: str = ""  # under pytest, the one that started this process

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def read(cls) -> Options:
        return cls(**json.loads(os.environ.get(VARIABLE, "{}")))


current = functools.cache(Options.read)


def gpus_on_node() -> int:
    return current().gpus_per_node or int(os.environ.get("LOCAL_WORLD_SIZE") or USUAL_GPUS_PER_NODE)
