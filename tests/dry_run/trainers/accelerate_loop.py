"""A loop on accelerate, which learns its layout from `accelerate launch`."""

import cases
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

WIDTH, STEPS = 8192, 2


def train(kind, ranks):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    assert (accelerator.distributed_type.name, accelerator.num_processes) == (kind, int(ranks))
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    rows = torch.randn(2 * STEPS * 4 * int(ranks), WIDTH, dtype=torch.bfloat16)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(rows, 4, shuffle=True)
    )
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(batch).square().mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert len(accelerator.gather(loss.detach())) == int(ranks)
    cases.assert_on_nccl(loss)
    assert not accelerator.optimizer_step_was_skipped
    accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    accelerator.load_state("saved")


cases.run(globals())
