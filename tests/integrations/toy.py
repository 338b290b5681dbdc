"""A model that overflows fp16 in ``loud``, and a LightningModule that trains it."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import SumMetric

from tests.inference.models import Loud, inputs, relative_error


def batches(count=6, rank=0):
    return [
        (inputs(seed=100 * rank + index), inputs(seed=50 + index)[:, :4]) for index in range(count)
    ]


def loader(data):
    return torch.utils.data.DataLoader(data, batch_size=None)


def assert_same_updates(found, expected, tolerance=0.02):
    """Compare what training changed, which the large initial weights would hide."""
    start = Loud()
    for layer in ("norm", "last"):
        moves = (
            nn.utils.parameters_to_vector(getattr(net, layer).parameters()).detach()
            - nn.utils.parameters_to_vector(getattr(start, layer).parameters()).detach()
            for net in (found, expected)
        )
        assert relative_error(*moves) < tolerance


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = Loud(), SumMetric()
        self.losses, self.dtypes = [], set()
        self.net.last.register_forward_hook(lambda *call: self.dtypes.add(call[-1].dtype))

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.seen.update(1)
        self.log("loss", loss, on_epoch=True, on_step=False, batch_size=1)
        self.log_dict({"batches": 1.0}, on_epoch=True, on_step=False, batch_size=1, reduce_fx="sum")
        return {"loss": loss, "unreduced": loss}

    def on_train_batch_end(self, outputs, batch, index):
        self.losses.append(outputs["unreduced"].item() if outputs else None)

    def validation_step(self, batch):
        self.log("validation", self.loss(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


def trainer(plugin=None, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    defaults = {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0}
    return lightning.Trainer(plugins=plugin, **quiet, **defaults | options)


def fabric_loop(fabric, data, *, replay):
    """Two batches to an update, clipped."""
    net = Loud()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.05))
    for index, (x, y) in enumerate(data):

        def loss(x=x, y=y):
            return F.mse_loss(model(x), y) / 2

        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(loss if replay else loss())
        if index % 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
    return net
