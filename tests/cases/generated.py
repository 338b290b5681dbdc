"""Random healthy models, data, losses and loops: ``python -m tests.cases.generated``.

Every step's gradient is compared with fp32's and with torch.autocast's at the same weights. A step
is *harmed* if it is over 10% from fp32's and three times as far as under autocast in bf16.
"""

import argparse
import copy
import itertools
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.cases.doors import DOORS
from tests.cases.judge import flat_gradient
from tests.cases.ordinary import MOST_ALARMS, logged_warnings

STEPS, WIDTH, LENGTH, CLASSES = 9, 16, 6, 5

# ---- Models. A block maps (examples, LENGTH, WIDTH) to the same.


class Block(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, x):
        return self.run(x, *self.layers)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def feed_forward(rng):
    activation = rng.choice([nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.LeakyReLU, nn.ELU])
    return nn.Sequential(linear(), activation(), nn.Dropout(rng.choice([0, 0.2])), linear())


def attention(x, layer):
    return x + layer(x, x, x, need_weights=False)[0]


BLOCKS = {
    "feed_forward": feed_forward,
    "residual": lambda rng: Block(lambda x, f: x + f(x), feed_forward(rng)),
    "checkpointed": lambda rng: Block(
        lambda x, f: x + checkpoint(f, x, use_reentrant=False), feed_forward(rng)
    ),
    "gated": lambda rng: Block(lambda x, a, b: x + a(x) * b(x).sigmoid(), linear(), linear()),
    "layer_norm": lambda rng: nn.Sequential(linear(), nn.LayerNorm(WIDTH)),
    "convolution": lambda rng: Block(
        lambda x, f, norm: norm(f(x.mT)).relu_().mT,
        nn.Conv1d(WIDTH, WIDTH, 3, padding=1, bias=False),
        rng.choice([nn.BatchNorm1d(WIDTH), nn.GroupNorm(4, WIDTH)]),
    ),
    "pooling": lambda rng: Block(lambda x, f: F.max_pool1d(f(x).mT, 3, 1, 1).mT, linear()),
    "attention": lambda rng: Block(attention, nn.MultiheadAttention(WIDTH, 2, batch_first=True)),
    "recurrent": lambda rng: Block(
        lambda x, f: x + f(x)[0], rng.choice([nn.GRU, nn.LSTM])(WIDTH, WIDTH, batch_first=True)
    ),
}

# ---- Data, most of which repeats itself. Each makes a batch from a size and a table of examples.

DATA = {
    "gaussian": lambda size, table: torch.randn(size, LENGTH, 8),
    "few_examples": lambda size, table: table[torch.randint(len(table), (size,))],
    "one_batch": lambda size, table: table.repeat(size // len(table), 1, 1),
    "yes_no": lambda size, table: (torch.rand(size, LENGTH, 8) < 0.3).float(),
    "one_hot": lambda size, table: F.one_hot(torch.randint(8, (size, LENGTH)), 8).float(),
    "padded": lambda size, table: (
        torch.randn(size, LENGTH, 8)
        * (torch.arange(LENGTH)[:, None] < torch.randint(1, LENGTH, (size, 1, 1)))
    ),
}

# ---- Losses of outputs and targets, both (examples, LENGTH, CLASSES).

LOSSES = {
    "squared": F.mse_loss,
    "summed": lambda output, y: F.mse_loss(output, y, reduction="sum"),
    "tiny": lambda output, y: 1e-4 * F.smooth_l1_loss(output, y),
    "cross_entropy": lambda output, y: F.cross_entropy(output.mT, y.argmax(-1)),
    "last_only": lambda output, y: F.cross_entropy(output[:, -1], y[:, 0].argmax(-1)),
    "binary": lambda output, y: F.binary_cross_entropy_with_logits(output, (y > 0).float()),
    "distillation": lambda output, y: F.kl_div(
        output.log_softmax(-1), y.softmax(-1), reduction="batchmean"
    ),
}

# ---- Loops. Each yields the functions that one update differentiates.


def plain(call, loss, x, y):
    yield lambda: loss(call(x), y)


def accumulation(call, loss, x, y):
    for part in (slice(0, None, 2), slice(1, None, 2)):
        yield lambda part=part: loss(call(x[part]), y[part]) / 2


def two_views(call, loss, x, y):
    yield lambda: loss(call(x), y) + loss(call(x.flip(1)), y.flip(1))


def own_targets(call, loss, x, y):
    def function():
        with torch.no_grad():
            target = y + 0.5 * call(x.roll(1, 0))
        return F.mse_loss(call(x), target)

    yield function


def checkpoint_around(call, loss, x, y):
    yield lambda: loss(checkpoint(call, x, use_reentrant=False), y)


def buffer_is_reused(call, loss, x, y):
    def function():
        staging = x.clone()
        output = call(staging * 1)
        staging.zero_()
        return loss(output, y)

    yield function


def gradient_penalty(call, loss, x, y):
    def function():
        with sdpa_kernel(SDPBackend.MATH), _without_onednn():
            output = call(point := x.clone().requires_grad_())
        (slope,) = torch.autograd.grad(output[..., 0].sum(), point, create_graph=True)
        return loss(output, y) + 0.1 * slope.square().mean()

    yield function


LOOPS = [
    *(plain, accumulation, two_views, own_targets),
    *(checkpoint_around, buffer_is_reused, gradient_penalty),
]


def gradient_of(model, functions, backward):
    model.zero_grad()
    for function in functions:
        backward(function)
    return flat_gradient(model)


def judged(seed, door, dtype):
    """What a seed builds, its worst harmed step's error or 0, and its alarms."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    names = rng.choices(list(BLOCKS), k=rng.randint(1, 4))
    data, loss, loop = rng.choice(list(DATA)), rng.choice(list(LOSSES)), rng.choice(LOOPS)
    blocks = [BLOCKS[name](rng) for name in names]
    model = nn.Sequential(nn.Linear(8, WIDTH), *blocks, nn.Linear(WIDTH, CLASSES))
    twin, table, truth = copy.deepcopy(model), torch.randn(8, LENGTH, 8), torch.randn(8, CLASSES)
    optimizer, size = torch.optim.Adam(model.parameters(), 3e-3), rng.choice([16, 64])

    def under_autocast(x):
        with torch.autocast("cpu", torch.bfloat16):
            return twin(x).float()

    worst = 0.0
    with logged_warnings() as records:
        precision = DOORS[door](model, optimizer, dtype=dtype)
        for _ in range(STEPS):
            x = DATA[data](size, table)
            batch, found = (LOSSES[loss], x, x @ truth), []
            for call in (twin, under_autocast):
                twin.load_state_dict(model.state_dict())
                with torch.random.fork_rng(), _without_onednn():
                    found.append(gradient_of(twin, loop(call, *batch), lambda f: f().backward()))
            found.append(gradient_of(model, loop(model, *batch), precision.backward))
            peer, ours = (float((each - found[0]).norm() / found[0].norm()) for each in found[1:])
            worst = worst if ours <= max(0.1, 3 * peer) else max(worst, ours)
            precision.step()
    built = f"{'+'.join(names)} on {data} with {loss}, {loop.__name__}"
    return built, worst, [each.getMessage() for each in records]


def _without_onednn():
    """Its recurrent layers refuse bf16 on most CPUs, and have no second derivative."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args(argv)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    runs = list(itertools.product(seeds, DOORS, ("fp16", "bf16")))
    harmed = alarmed = 0
    for run in runs:
        built, harm, alarms = judged(*run)
        harmed, alarmed = harmed + bool(harm), alarmed + bool(alarms)
        if harm or alarms:
            print(*run, built, f"harm {harm:.0%}", *alarms[:2], sep="; ", flush=True)
    print(f"of {len(runs)} runs, {harmed} harmed and {alarmed} alarmed")
    return int(harmed > 0 or alarmed > MOST_ALARMS * len(runs))


if __name__ == "__main__":
    sys.exit(main())
