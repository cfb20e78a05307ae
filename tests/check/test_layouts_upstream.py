"""The rules on layouts against the frameworks' own checks, over a grid of sizes."""

import json
import subprocess
from itertools import product

import pytest
from jobs import framework_python

pytestmark = pytest.mark.frameworks

ASK = """
import json, sys
{imports}
def accepts(sizes):
    try:
        {make}
    except (AssertionError, ValueError):
        return False
    return True
print(json.dumps([accepts(sizes) for sizes in json.load(sys.stdin)]))
"""


def accepted_by(framework, imports, make, grid):
    command = [framework_python(framework), "-c", ASK.format(imports=imports, make=make)]
    run = subprocess.run(command, input=json.dumps(grid), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    answers = json.loads(run.stdout.splitlines()[-1])
    assert set(answers) == {True, False}
    return answers


def has_no_error(report):
    return not any(finding.severity == "error" for finding in report.findings)


def test_torchtitan_accepts_the_same_degrees(lint):
    grid = list(product((1, 2, 3), (-1, 1, 2, 4), (1, 2), (1, 3, 4), (1, 2)))
    # The package's own __init__ needs triton, which comes only with torch for GPUs.
    imports = (
        "from importlib.util import find_spec, module_from_spec\n"
        "sys.modules['torchtitan'] = module_from_spec(find_spec('torchtitan'))\n"
        "from torchtitan.distributed import ParallelDims"
    )
    expected = accepted_by("torchtitan", imports, "ParallelDims(*sizes, 1, 1, 24)", grid)
    names = ("data_parallel_replicate", "data_parallel_shard")
    names += ("context_parallel", "tensor_parallel", "pipeline_parallel")
    for sizes, is_accepted in zip(grid, expected, strict=True):
        flags = [f"--parallelism.{n}_degree {size}" for n, size in zip(names, sizes, strict=True)]
        script = f"torchrun --standalone --nproc 24 -m torchtitan.train {' '.join(flags)}"
        assert has_no_error(lint(script)) == is_accepted, script


def test_megatron_accepts_the_same_heads_and_stages(lint):
    grid = list(product((1, 4, 8), (12, 24), (2, 4, 12), (3, 4, 5), (4, 5), (3, 6)))
    make = (
        "TransformerConfig(num_layers=21, hidden_size=48, pipeline_dtype=torch.float32, **dict(zip("
        "('tensor_model_parallel_size', 'num_attention_heads', 'num_query_groups', "
        "'pipeline_model_parallel_size', 'num_layers_in_first_pipeline_stage', "
        "'num_layers_in_last_pipeline_stage'), sizes)))"
    )
    imports = "import torch\nfrom megatron.core.transformer import TransformerConfig"
    expected = accepted_by("megatron-0.12", imports, make, grid)
    script = (
        "python pretrain_gpt.py --num-layers 21 --tensor-model-parallel-size {} "
        "--num-attention-heads {} --group-query-attention --num-query-groups {} "
        "--pipeline-model-parallel-size {} --decoder-first-pipeline-num-layers {} "
        "--decoder-last-pipeline-num-layers {}"
    )
    for sizes, is_accepted in zip(grid, expected, strict=True):
        report = lint(script.format(*sizes), assume={"megatron-core": "0.12.0"})
        assert has_no_error(report) == is_accepted, sizes
