"""Each rank prints what it was told, and what it shares with the others."""

import atexit
import json
import os
import random
import sys
import threading

import facts_settings as settings
import numpy as np
import torch
import torch.distributed as dist

BEGUN_BY = os.readlink("/proc/self")
RANK = os.environ["RANK"]
NAMES = ("LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_MAX_RESTARTS")


def say(text):
    os.write(1, f"{text}\n".encode())


class Closing:
    def __del__(self):
        say(f"destructor {RANK}")


def after_the_script():
    threading.main_thread().join()
    say(f"thread {RANK}")


facts = {
    **{name: os.environ[name] for name in NAMES},
    "arguments": sys.argv[1:],
    "imported by": settings.IMPORTED_BY,
    "begun by": BEGUN_BY,
    "hash": hash("a"),
    "line": settings.LINES.readline().decode(),
    "draws": [random.random(), np.random.rand(), torch.rand(1, device="cpu").item()],
}
dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
store.set(f"facts {RANK}", json.dumps(facts))
dist.barrier()
if RANK == "0":
    say(json.dumps([json.loads(store.get(f"facts {n}")) for n in range(dist.get_world_size())]))
dist.destroy_process_group()

closing = Closing()
atexit.register(say, f"hook {RANK}")
threading.Thread(target=after_the_script).start()
never_closed = open(os.dup(1), "w")  # noqa: SIM115
never_closed.write(f"file {RANK}\n")
if RANK != "0":
    sys.exit(0)
