"""Plays the scenarios on two ranks, and prints each one's results and its native calls.

job.py [--switch] [SCENARIO...]: all of them by default, or all but those written as -NAME.

With --switch, for a job that is recorded in Python, the native recorder takes over with calls in
flight, and is left without its proof of the frames' layout.
"""

import hashlib
import importlib
import sys
import threading

import torch
import torch.distributed as dist
from generated.patterns.common import as_plain_data
from inside_recorder import native_calls, recorder_module

from differential import calls, misdeeds, processes  # noqa: F401
from differential.stage import SCENARIOS, destroy, finish_unseen, say


def offer_library():
    loading, cache = recorder_module("native.loading"), recorder_module("native.cache")
    target = recorder_module("native.target").of_this_process(cache.folders())
    importlib.import_module("_commsan.recorder.native.hot_path")._prove_frame_layout = bool
    loading._offer(cache.find_library(target.caches, target)[1])


def across_a_switch(switches):
    """The calls are issued under one recorder, and waited for or abused under the other."""
    tensors = [torch.ones(2) for _ in range(6)]
    handles = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for handle in handles:
        finish_unseen(handle)
    thread = threading.Thread(target=offer_library if switches else None)
    thread.start()
    thread.join()
    dist.broadcast(torch.ones(2), 0)
    tensors[4].add_(1)
    del handles[3]
    for handle in handles:
        handle.wait()


def main(words):
    dist.init_process_group("gloo")
    across_a_switch("--switch" in words)
    names = [word for word in words if not word.startswith("-")] or SCENARIOS
    for name in (name for name in names if f"-{name}" not in words):
        before, result = native_calls(), SCENARIOS[name](dist.get_rank())
        say(f"{name} gave {hashlib.sha256(repr(as_plain_data(result)).encode()).hexdigest()[:12]}")
        say(f"{name} had native calls: {native_calls() - before}")
    destroy()


main(sys.argv[1:])
