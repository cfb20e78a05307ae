"""transformers' Trainer on two layers of Llama 8B, which with its embeddings have 3 GB."""

import os

import cases
import safetensors.torch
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


def load(attention):
    return AutoModelForCausalLM.from_pretrained(
        "llama", attn_implementation=attention, dtype=torch.float32
    )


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
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (8, 2048))]
    trainer = Trainer(
        load(attention),
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:2],
        compute_metrics=lambda found: {"rows": len(found.predictions)},
    )
    try:
        trainer.train()
        assert trainer.accelerator.distributed_type.name == kind
        cases.assert_on_nccl(next(trainer.model.parameters()))
        assert trainer.state.global_step == STEPS
        assert not trainer.accelerator.optimizer_step_was_skipped
        assert sum("eval_loss" in entry for entry in trainer.state.log_history) == STEPS
        trainer.save_model()
        arguments.max_steps += 1
        if kind == "DEEPSPEED":  # it refuses a second plugin
            AcceleratorState._reset_state()
        trainer = Trainer(load(attention), arguments, train_dataset=rows, eval_dataset=rows[:2])
        assert trainer.train(resume_from_checkpoint=True).global_step == STEPS + 1
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.clear()
        os.environ.update(environment)


def generate():
    gpu = int(os.environ["LOCAL_RANK"])
    model = AutoModelForCausalLM.from_pretrained("llama", device_map={"": gpu})
    tokens = model.generate(torch.randint(1000, (2, 16), device=gpu), max_new_tokens=2)
    cases.assert_on_nccl(tokens)


def small_tensors_read_back():
    name, gpu = f"{os.getpid()}.safetensors", int(os.environ["LOCAL_RANK"])
    large = {str(each): torch.randn(1023, 1025, dtype=each) for each in (torch.half, torch.double)}
    saved = {**large, "ids": torch.arange(5), "flags": torch.ones(3, dtype=torch.bool)}
    safetensors.torch.save_file(saved, name, {"note": "kept"})
    loaded = safetensors.torch.load_file(name, device=gpu)
    cases.assert_on_nccl(loaded["ids"])
    assert loaded["ids"].tolist() == [0, 1, 2, 3, 4] and loaded["flags"].tolist() == [True] * 3
    with safetensors.safe_open(name, "numpy") as file:  # which is the library's own reader
        assert file.metadata() == {"note": "kept"}
        assert all(file.get_tensor(key).shape == loaded[key].shape == (1023, 1025) for key in large)


def publish():
    """Write the checkpoint that the other cases start from."""
    TrainingArguments("unused")  # it starts the process group
    AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained("llama")
    torch.distributed.barrier()
    stored = os.stat("llama/model.safetensors")
    assert stored.st_size > 2 << 30 and stored.st_blocks * 512 < 1 << 20


cases.run(globals())
