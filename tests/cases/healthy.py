"""Healthy models whose fp16 gradient is far from fp32's for reasons that need no repair."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

from tests.cases.models import linear_target, mlp
from tests.cases.more_models import Net

HEALTHY = {}  # By name, a function that returns a model and the arguments that give its loss.


def healthy(build):
    HEALTHY[build.__name__] = build
    return build


def fitted(model, *batch, steps=150, lr=1e-2):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
        schedule.step()
    model.zero_grad()
    return model, batch


def supervised(net, loss):
    return Net(lambda m, x, y: loss(m.net(x), y), net=net)


@healthy
def exact_least_squares():
    x, layer = torch.randn(64, 8), nn.Linear(8, 2)
    return supervised(layer, F.mse_loss), (x, layer(x).detach())


@healthy
def converged_on_noisy_targets():
    x = torch.randn(64, 8)
    y = linear_target(x, 2) + 0.3 * torch.randn(64, 2)
    return fitted(supervised(nn.Linear(8, 2), F.mse_loss), x, y, lr=0.1)


@healthy
def converged_l1():
    x = torch.randn(64, 8)
    return fitted(supervised(mlp(8, 2), F.l1_loss), x, linear_target(x, 2), lr=0.03)


@healthy
def exact_l1():
    x, net = torch.randn(64, 8), mlp(8, 2)
    return supervised(net, F.l1_loss), (x, net(x).detach() + 1e-4 * torch.randn(64, 2))


@healthy
def converged_classifier():
    x = torch.randn(32, 8)
    return fitted(supervised(mlp(8, 4), F.cross_entropy), x, torch.arange(32) % 4, lr=0.2)


@healthy
def deep_batch_norm_stack():
    """At initialisation each layer amplifies any difference, so the gradient is chaotic."""
    layers = [m for _ in range(30) for m in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    net = nn.Sequential(*layers, nn.Linear(32, 4))
    return supervised(net, F.cross_entropy), (torch.randn(16, 32), torch.arange(16) % 4)


@healthy
def residual_network_on_two_images():
    def block():
        def unit():
            return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()

        return Net(lambda m, x: F.relu(x + m.body(x)), body=nn.Sequential(*unit(), *unit()[:2]))

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), *(block() for _ in range(12)), *head)
    return supervised(net, F.cross_entropy), (torch.randn(2, 3, 10, 10), torch.arange(2))


@healthy
def transformer_with_dropout():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True)
    x = torch.randn(2, 6, 16)
    return supervised(nn.TransformerEncoder(layer, 2), F.mse_loss), (x, x.roll(1, 1))


@healthy
def recurrent_with_dropout():
    rnn = nn.LSTM(8, 8, num_layers=2, dropout=0.5)
    return Net(lambda m, x: F.mse_loss(m.rnn(x)[0], x), rnn=rnn), (torch.randn(9, 4, 8),)


@healthy
def variational_autoencoder():
    def forward(m, x):
        mean, log_variance = m.encoder(x).chunk(2, -1)
        z = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        return F.mse_loss(m.decoder(z), x) + (mean**2 + log_variance.exp() - log_variance).mean()

    return Net(forward, encoder=mlp(8, 8), decoder=mlp(4, 8)), (torch.randn(32, 8),)


@healthy
def sampled_latents_in_a_loop():
    def forward(m, frames):
        state, loss = torch.zeros(2, 16), 0
        for frame in frames:
            latent = D.OneHotCategoricalStraightThrough(logits=m.prior(state).view(2, 16, 8))
            state = m.cell(latent.rsample().flatten(1), state)
            loss = loss + F.mse_loss(m.decoder(state), frame)
        return loss

    layers = {"prior": nn.Linear(16, 128), "cell": nn.GRUCell(128, 16), "decoder": mlp(16, 4)}
    return Net(forward, **layers), (torch.randn(16, 2, 4),)


@healthy
def routed_experts():
    def forward(m, x, y):
        weights, chosen = m.router(x).softmax(-1).max(-1)
        outputs = torch.stack([expert(x) for expert in m.experts], 1)
        return F.mse_loss(weights[:, None] * outputs[torch.arange(len(x)), chosen], y)

    x, experts = torch.randn(48, 8), nn.ModuleList(mlp(8, 2) for _ in range(8))
    return Net(forward, router=nn.Linear(8, 8), experts=experts), (x, linear_target(x, 2))


@healthy
def noise_from_a_private_generator():
    generator = np.random.default_rng(0)

    def forward(m, x):
        noise = torch.from_numpy(generator.standard_normal(x.shape, dtype=np.float32))
        return F.mse_loss(m.net(x + noise), noise)

    return Net(forward, net=mlp(8, 8)), (torch.randn(8, 8),)
