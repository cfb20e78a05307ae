"""Under either recorder, a job keeps its own exceptions and survives a look at its buffers."""

import sys

import pytest
from jobs import sanitize

SIGNALS = """
import signal, sys, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
modules = {n.removeprefix("_commsan.recorder."): m for n, m in list(sys.modules.items())}

class Preempted(Exception):
    pass

class Job:
    def on_signal(self, *arguments):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise Preempted

def is_raised_from(function):
    '''Have the signal arrive in a function of the recorder, once the loop's site is known.'''
    def send(frame, event, argument):
        if event == "call" and frame.f_code.co_name == function:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    modules["session"].session.failed_parts.clear()
    signal.signal(signal.SIGUSR1, Job().on_signal)
    try:
        for step in range(13):
            sys.setprofile(send if step == 12 else None)
            dist.all_reduce(torch.ones(1))
    except Preempted:
        return True

assert is_raised_from("subject_of")
assert modules["session"].session.failed_parts
if not modules["native.hot_path"].calls():
    assert is_raised_from("_record")
"""

FREED = """
import os, sys, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
for offset in (0, 4):
    for step in range(40):
        whole = torch.ones(8)
        part = whole[offset : offset + 4]
        if step % 13 == 0:
            whole.untyped_storage().resize_(0)
        dist.isend(part, 1).wait()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("recorder", ["native", "python"])
def test_a_freed_message_and_a_raising_signal_handler(library, recorder, tmp_path):
    job = sanitize([sys.executable, "-c", FREED + SIGNALS], tmp_path, "--recorder", recorder)
    assert (job.status, job.errors, job.report["recorder"]) == (0, [], recorder), job.stderr
    assert "A signal handler of the job" in str(job.report["gaps"])
