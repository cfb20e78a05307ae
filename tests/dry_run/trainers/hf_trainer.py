"""transformers' Trainer on two layers of Llama 8B, which with its embeddings have 3 GB."""

import os

import cases
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

STEPS = 2
CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=2,
    num_attention_heads=32,
    num_key_value_heads=8,
)


def zero(stage):
    return {
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        **{name: {"enabled": "auto"} for name in ("bf16", "fp16")},
        **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto"),
    }


LAYOUTS = {
    "ddp": ("MULTI_GPU", {}),
    "fsdp1": ("FSDP", {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 1}}),
    "fsdp2": (
        "FSDP",
        {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True}},
    ),
    "zero2": ("DEEPSPEED", {"deepspeed": zero(2)}),
    "zero3": ("DEEPSPEED", {"deepspeed": zero(3)}),
}


def train(layout, precision, attention="sdpa"):
    environment = dict(os.environ)
    kind, options = LAYOUTS[layout]
    arguments = TrainingArguments(
        f"{layout}-{precision}",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_checkpointing=True,
        eval_strategy="steps",
        logging_steps=1,
        save_steps=STEPS,
        dataloader_num_workers=4,
        report_to="none",
        disable_tqdm=True,
        **{precision: True},
        **options,
    )
    model = AutoModelForCausalLM.from_pretrained(
        "llama", attn_implementation=attention, dtype=torch.float32
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (8, 2048))]
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])
    try:
        trainer.train()
        assert trainer.accelerator.distributed_type.name == kind
        cases.assert_on_nccl(next(trainer.model.parameters()))
        assert trainer.state.global_step == STEPS
        assert not trainer.accelerator.optimizer_step_was_skipped
        assert sum("eval_loss" in entry for entry in trainer.state.log_history) == STEPS
        trainer.save_model()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.clear()
        os.environ.update(environment)


def publish():
    """Write the checkpoint that the other cases start from."""
    TrainingArguments("unused")  # it starts the process group
    AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained("llama")
    torch.distributed.barrier()
    stored = os.stat("llama/model.safetensors")
    assert stored.st_size > 2 << 30 and stored.st_blocks * 512 < 1 << 20


cases.run(globals())
