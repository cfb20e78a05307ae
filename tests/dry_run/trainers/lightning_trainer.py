"""Lightning's Trainer and Fabric."""

import os

import cases
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH, STEPS = 8192, 2
NODES = int(os.environ.get("NODES", "1"))
PLACE = {"accelerator": "gpu", "devices": 2, "num_nodes": NODES}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))

    def forward(self, batch):
        loss = self.layers(batch).square().mean()
        cases.assert_on_nccl(loss)
        return loss

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("loss", self(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader():
    return DataLoader(torch.randn(16 * NODES, WIDTH), 4, num_workers=2, pin_memory=True)


def trainer(strategy, precision):
    fitter = lightning.Trainer(
        **PLACE,
        strategy=strategy,
        precision=precision,
        max_steps=STEPS,
        sync_batchnorm=strategy == "ddp",
        enable_progress_bar=False,
    )
    fitter.fit(Model(), loader(), loader())
    assert (fitter.global_step, fitter.world_size) == (STEPS, 2 * NODES)
    assert os.path.exists(fitter.checkpoint_callback.best_model_path)


def fabric(strategy, precision):
    runner = lightning.Fabric(**PLACE, strategy=strategy, precision=precision)
    runner.launch()
    with runner.init_module():
        model = Model()
    model, optimizer = runner.setup(model, model.configure_optimizers())
    for batch in runner.setup_dataloaders(loader()):
        runner.backward(model(batch))
        optimizer.step()
    assert {int(each["step"]) for each in optimizer.state.values()} == {STEPS}
    state = {"model": model, "optimizer": optimizer}
    runner.save(f"{strategy}.ckpt", state)
    runner.load(f"{strategy}.ckpt", state)


if __name__ == "__main__":
    cases.run(globals())
