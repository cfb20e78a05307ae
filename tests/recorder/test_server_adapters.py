"""An adapter that does not fit the installed server is a gap, and the job goes on."""

import sys

from jobs import assert_unharmed, sanitize

JOB = """
import torch.distributed as dist
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import custom_all_reduce, quick_all_reduce, symm_mem

from flashinfer import comm

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
custom, quick = custom_all_reduce.CustomAllreduce(), quick_all_reduce.QuickAllReduce()
print(custom.reduce(1), quick.quick_all_reduce([2]), comm.allreduce_fusion(input=3))
"""
MODULES = {
    "parallel_state": "",
    "device_communicators/custom_all_reduce": "class CustomAllreduce:\n reduce = abs",
    "device_communicators/quick_all_reduce": (
        "class QuickAllReduce:\n def quick_all_reduce(self, *tensors): return tensors[0]"
    ),
    "device_communicators/symm_mem": "class SymmMemCommunicator:\n def all_reduce(self, x): pass",
}


def test_a_release_with_other_names_and_arguments(tmp_path):
    for name, source in MODULES.items():
        path = tmp_path / "vllm" / "distributed" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    (tmp_path / "flashinfer").mkdir()
    (tmp_path / "flashinfer" / "comm.py").write_text("def allreduce_fusion(input): return input")
    job = sanitize([sys.executable, "-c", JOB], tmp_path)

    assert_unharmed(job)
    assert job.stdout == "1 [2] 3\n"
    gaps = "\n".join(gap["summary"] for gap in job.report["gaps"])
    assert "this version of vllm.distributed.parallel_state" in gaps
    assert "through vLLM's custom all-reduce" in gaps
    assert "quick-reduce in a group that is not recorded" in gaps
    assert "FlashInfer's fused all-reduce" in gaps
    assert "symm" not in gaps  # it fits, and was only imported
