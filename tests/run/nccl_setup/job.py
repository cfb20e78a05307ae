"""Calls NCCL directly, says whether commsan's plugin is recording, and stays until `end` exists."""

import os
import time
from pathlib import Path

exec(os.environ.get("FIRST", ""))

from real_nccl.library import join  # noqa: E402

nccl, world = join()
world.all_reduce(16)
if ".nccl\n" in Path("/proc/self/maps").read_text():
    os.write(1, b"commsan's plugin is recording\n")
while not Path("end").exists():
    time.sleep(0.05)
world.destroy()
