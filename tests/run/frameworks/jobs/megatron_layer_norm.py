"""megatron-core's tensor parallelism (tp = 2) and DDP on CPU/Gloo, with a LayerNorm as in BLOOM.

Each argument is a scenario in a world of its own. With "bloom" in its name, only the first
tensor-parallel rank clips the LayerNorm's gradient, and with "stale", rank 3 changes a weight.
With "sharded" it uses the distributed optimizer, and with "bare" a plain one and no DDP.
"""

import os
import sys

import torch
import torch.distributed as dist
from megatron_vpp import TransformerConfig, on_cpu, parallel_state

# isort: split
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

HIDDEN = 16

# The optimizers insist on CUDA in further places.
torch.tensor = on_cpu(torch.tensor)
torch.Tensor.type = lambda self, *a, _type=torch.Tensor.type: (
    _type(self, *a) if a else _type(self).replace("torch.", "torch.cuda.")
)


class Block(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        torch.manual_seed(0)
        options = {"config": config, "init_method": config.init_method, "skip_bias_add": False}
        self.config, self.norm = config, torch.nn.LayerNorm(HIDDEN)
        self.up = ColumnParallelLinear(HIDDEN, 2 * HIDDEN, bias=True, **options)
        self.down = RowParallelLinear(
            2 * HIDDEN, HIDDEN, bias=True, input_is_parallel=True, **options
        )

    def forward(self, x):
        return self.down(self.up(self.norm(x))[0].tanh())[0]


def prepare(scenario, block):
    if "bare" in scenario:
        return block, torch.optim.SGD(block.parameters(), lr=0.5)
    is_sharded = "sharded" in scenario
    options = DistributedDataParallelConfig(
        use_distributed_optimizer=is_sharded, overlap_param_gather=is_sharded
    )
    model = DistributedDataParallel(block.config, options, block)
    settings = OptimizerConfig(lr=0.05, clip_grad=0.0, use_distributed_optimizer=is_sharded)
    return model, get_megatron_optimizer(settings, [model])


def train(scenario):
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    block = Block(config)
    model, optimizer = prepare(scenario, block)
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    is_first = parallel_state.get_tensor_model_parallel_rank() == 0
    for step in range(1, 7):
        optimizer.zero_grad()
        if model is not block:
            model.zero_grad_buffer()
        x = torch.randn(4, 2, HIDDEN, generator=generator)
        loss = (model(x) - x).square().mean()
        loss.backward()
        if model is not block:
            model.finish_grad_sync()  # step
        if "bloom" in scenario and step >= 3 and is_first:
            getattr(block.norm.weight, "main_grad", block.norm.weight.grad).clamp_(-1e-5, 1e-5)
        optimizer.step()  # step
        if "stale" in scenario and step == 3 and dist.get_rank() == 3:
            block.norm.bias.data += 1e-3
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.6f}", flush=True)
    for chunk in [model] if "sharded" in scenario else ():
        chunk.disable_forward_pre_hook()
    dist.barrier()
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group(
            "gloo", f"file://{os.path.abspath(name)}", rank=rank, world_size=size
        )
        train(name)
        dist.destroy_process_group()
