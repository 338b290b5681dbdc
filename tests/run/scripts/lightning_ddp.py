"""Lightning starts this script again for its second rank. fp16 overflows in it."""

import lightning
import torch
from torch import nn


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))

    def training_step(self, x):
        return (self.net(1e6 * x) - x[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False
)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(128, 4), 8))
