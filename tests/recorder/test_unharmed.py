"""Under either recorder, a job keeps its own exceptions and survives a look at its buffers."""

import sys

import pytest
from jobs import sanitize

SIGNALS = """
import contextlib, signal, sys, torch, torch.distributed as dist
from unittest import mock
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

# Ctrl-C between a call's record and its issue leaves the count in doubt.
tracking = modules["async_ops.tracking"]
with mock.patch.object(tracking, "before_issue", side_effect=KeyboardInterrupt):
    with contextlib.suppress(KeyboardInterrupt):
        dist.all_reduce(torch.ones(1), async_op=True)
events = modules["session"].session.journal._sticky.values()
assert any(event["event"] == "uncounted" for event in events)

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

COMPILED = """
@torch.compile(backend="eager")
def step(x):
    dist.all_reduce(x * 2, async_op=True).wait()
    return x + 1

step(torch.ones(1))
"""


@pytest.mark.parametrize("recorder", ["native", "python"])
def test_freed_messages_signal_handlers_and_compiled_waits(library, recorder, tmp_path):
    program = FREED + SIGNALS + COMPILED
    job = sanitize([sys.executable, "-c", program], tmp_path, "--recorder", recorder)
    assert (job.status, job.errors, job.report["recorder"]) == (0, [], recorder), job.stderr
    assert "A signal handler of the job" in str(job.report["gaps"])
    assert "get_ident" not in job.stderr
