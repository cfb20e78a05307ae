"""A small job that takes GPUs and NCCL if it sees them, and else the CPU and Gloo.

With SKIP_BATCH set, rank 1 leaves out a step of DeepSpeed's.
"""

import os
import sys

import torch
from torch import nn

HAS_GPUS = torch.cuda.is_available()


def zero(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # the CPU's way around Gloo
    deepspeed.init_distributed(auto_mpi_discovery=False)
    model = nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.Linear(512, 64))
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 40_000)
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 1.0,
        "zero_optimization": {
            "stage": int(stage),
            "stage3_param_persistence_threshold": 0,
            **buckets,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for step in range(3):
        if "SKIP_BATCH" in os.environ and (engine.global_rank, step) == (1, 1):
            continue
        engine.backward(engine(torch.randn(16, 64, device=engine.device)).square().mean())
        engine.step()
    torch.distributed.barrier()


def trainer():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    arguments = TrainingArguments(
        "trained",
        use_cpu=not HAS_GPUS,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        logging_steps=1,
        report_to="none",
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=2, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (32, 32))]
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4]).train()


name, *words = sys.argv[1].split(":")
globals()[name](*words)
assert torch.distributed.get_backend() == ("nccl" if HAS_GPUS else "gloo")
torch.distributed.destroy_process_group()
