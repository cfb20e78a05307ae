"""The native recorder writes events and finds stacks for the hooks, with Python's results."""

import sys

from jobs import sanitize

JOB = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
stacks = sys.modules["_commsan.recorder.writer.stacks"]
ring = sys.modules["_commsan.recorder.writer.ring"]
in_python = dict(vars(ring))
exec(open(ring.__file__).read(), in_python)
assert stacks.key_of_own_stack and ring.Ring.put_json is not in_python["Ring"].put_json

def written(kind, name):
    made = kind(name)
    texts = [letter * size for letter in "x\\u00e9" for size in range(90)]
    last = [made.put_json(text) for _ in range(500) for text in texts]  # more than one lap
    return last, open(name, "rb").read()[ring.HEADER_BYTES :]

assert written(ring.Ring, "native") == written(in_python["Ring"], "python")

def site(depth):
    return site(depth - 1) if depth else (stacks.here(), stacks.capture(sys._getframe()))

for _ in range(3):
    found = [site(depth) for depth in range(4)] + [site(0)]
    assert all(native.lines == python.lines for native, python in found)
    assert len({id(native) for native, _ in found}) == 5
    assert all(a[0] is b[0] for a, b in zip(found, globals().get("before", found)))
    before = found
dist.destroy_process_group()
"""


def test_events_and_stacks_are_those_of_the_python_recorder(library, tmp_path):
    job = sanitize([sys.executable, "-c", JOB], tmp_path, "--recorder", "native")
    assert (job.status, job.report["recorder"]) == (0, "native"), job.stderr
