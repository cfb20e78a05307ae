"""megatron-core's GPT as it is written for GPUs, in bfloat16, with an interleaved pipeline."""

import argparse
import inspect
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig

STAGES, CHUNKS, MICROBATCHES, STEPS = 2, 2, 4, 2

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=2)
parser.add_argument("--width", type=int, default=4096, help="also the length, and the vocabulary")
parser.add_argument("--sharded", action="store_true", help="use the distributed optimizer")
parser.add_argument("--no-deallocate", action="store_true")
parser.add_argument("--fused", action="store_true", help="use CUDA extensions")
args = parser.parse_args()


def make_chunk(config, chunk):
    position = parallel_state.get_pipeline_model_parallel_rank() + STAGES * chunk
    options = {"pre_process": position == 0, "post_process": position == STAGES * CHUNKS - 1}
    if "vp_stage" in inspect.signature(GPTModel).parameters:
        options["vp_stage"] = chunk
    else:
        parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
    model = GPTModel(config, get_gpt_layer_local_spec(), args.width, args.width, **options).cuda()
    settings = DistributedDataParallelConfig(use_distributed_optimizer=args.sharded)
    return DistributedDataParallel(config, settings, Float16Module(config, model))


def forward_step(data, model):
    tokens = torch.randint(args.width, (1, args.width), device="cuda")
    positions = torch.arange(args.width, device="cuda")[None]
    future = torch.ones(1, 1, args.width, args.width, dtype=torch.bool, device="cuda").triu(1)
    losses = model(tokens, positions, future, labels=tokens)
    return losses, lambda each: (each.mean(), {"loss": each.mean().detach()})


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(args.tp, STAGES, CHUNKS)
model_parallel_cuda_manual_seed(1)
config = TransformerConfig(
    num_layers=STAGES * CHUNKS,
    hidden_size=args.width,
    num_attention_heads=8,
    tensor_model_parallel_size=args.tp,
    pipeline_model_parallel_size=STAGES,
    virtual_pipeline_model_parallel_size=CHUNKS,
    bf16=True,
    params_dtype=torch.bfloat16,
    pipeline_dtype=torch.bfloat16,
    gradient_accumulation_fusion=args.fused,
    masked_softmax_fusion=args.fused,
    overlap_p2p_comm=True,
    batch_p2p_comm=False,
    deallocate_pipeline_outputs=not args.no_deallocate,
    finalize_model_grads_func=finalize_model_grads,
)
chunks = [make_chunk(config, chunk) for chunk in range(CHUNKS)]
settings = OptimizerConfig(
    lr=1e-4, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=args.sharded
)
optimizer = get_megatron_optimizer(settings, chunks)
for _ in range(STEPS):
    optimizer.zero_grad()
    for chunk in chunks:
        chunk.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[None] * CHUNKS,
        model=chunks,
        num_microbatches=MICROBATCHES,
        seq_length=args.width,
        micro_batch_size=1,
        forward_only=False,
    )
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
