"""A recording on NCCL has only the hosts' times, and dumps in its folder may have the devices'."""

from fault_suite import launch
from simulated_devices import Watchdog, sharded

import commsan

JOB = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
"""


def test_the_final_report_uses_them(stage):
    (script := stage.folder / "job.py").write_text(JOB)
    job = stage.run(launch(2, script), env={"NCCL_STAND_IN": "nccl"})
    before = commsan.diagnose(job.out)
    (node,) = job.out.glob("run-*/*.commsan")
    Watchdog(sharded(2, 1, speeds={1: 1.5})).write(job.out / "flight" / node.name)
    after = commsan.diagnose(job.out)
    (added,) = (each for each in after.findings if each not in before.findings)
    assert (added.slowness.kind, added.ranks, after.timing.source) == ("rank", (1,), "device")
    assert after.gaps == before.gaps
