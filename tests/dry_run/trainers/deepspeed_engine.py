"""DeepSpeed's engines, with the optimizers of its config."""

import cases
import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

WIDTH, STEPS = 8192, 3


def layers():
    return [nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()]


def start(model, precision, optimizer, zero):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "optimizer": {"type": optimizer, "params": {"lr": 1e-3}},
        precision: {"enabled": True},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def finish(engine, loss):
    assert deepspeed.get_accelerator().device_name() == "cuda"
    cases.assert_on_nccl(loss)
    assert (engine.global_steps, engine.skipped_steps) == (STEPS, 0), engine.skipped_steps
    engine.save_checkpoint("saved")
    assert engine.load_checkpoint("saved")[0]
    engine.destroy()


def zero(stage, precision, optimizer="AdamW", offload=""):
    settings = {"stage": int(stage), "overlap_comm": stage != "1"}
    for part in offload.split("+") if offload else ():
        settings[f"offload_{part}"] = {"device": "cpu", "pin_memory": True}
    with deepspeed.zero.Init(enabled=stage == "3"):
        model = nn.Sequential(*layers())
    engine = start(model, precision, optimizer, settings)
    dtype = torch.half if precision == "fp16" else torch.bfloat16
    for _ in range(2 * STEPS):
        loss = (
            engine(torch.randn(4, WIDTH, device=engine.device, dtype=dtype)).float().square().mean()
        )
        engine.backward(loss)
        engine.step()
    finish(engine, loss)


def pipeline(stage, precision):
    model = PipelineModule(layers(), num_stages=2, loss_fn=nn.MSELoss())
    engine = start(model, precision, "Adam", {"stage": int(stage)})
    batch = torch.randn(4, WIDTH, dtype=torch.half if precision == "fp16" else torch.bfloat16)
    for _ in range(STEPS):
        loss = engine.train_batch(iter([(batch, batch)] * 2))
    finish(engine, loss)


def nvme():
    place = {"device": "nvme", "nvme_path": "swap"}
    start(nn.Sequential(*layers()), "bf16", "Adam", {"stage": 3, "offload_optimizer": place})


deepspeed.init_distributed(auto_mpi_discovery=False)
cases.run(globals())
