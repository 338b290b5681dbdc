"""Streams, pinned memory, and running out of the device's."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import cuda, nn

from tests.cases.device import memory_limit, reset_peak
from tests.probes.probe import BOTH, alarms
from tests.probes.training import Setup, mlp, mse, relative

LATE = 20_000_000  # Clock cycles, about 10 ms: a read that does not wait for a stream comes first.


@functools.cache
def _side_stream():
    return cuda.Stream()


class Forked(nn.Module):
    """A slow branch on a side stream. Unless it ``joins``, the caller waits for that stream."""

    def __init__(self, *, joins):
        super().__init__()
        self.a, self.b, self.joins = mlp(), mlp(), joins

    def forward(self, x):
        main, side = cuda.current_stream(), _side_stream()
        side.wait_stream(main)
        with cuda.stream(side):
            cuda._sleep(LATE)
            second = self.b(x)
        x.record_stream(side)
        second.record_stream(main)
        first = self.a(x)
        if self.joins:
            main.wait_stream(side)
        return first, second


def side_streams(probe):
    def joined(model, x, y):
        first, second = model(x)
        cuda.current_stream().wait_stream(_side_stream())
        out = first.float() + second.float()
        return F.mse_loss(out, y), out

    def late(model, x, y):
        cuda._sleep(LATE)
        return mse(model, x * 1, y)

    data = probe.regression()
    probe.compare("joined in forward", Setup(lambda: Forked(joins=True), data, joined))
    with cuda.stream(cuda.Stream()):
        probe.compare("whole step on a stream", Setup(mlp, data, late))
    probe.compare("joined by the caller", Setup(lambda: Forked(joins=False), data, joined))


class Uploads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x.to(self.body[0].weight.device, non_blocking=True, copy=True))


def pinned_inputs(probe):
    """A prefetcher refills its pinned buffer through NumPy after the upload: no version moves."""
    data, pin = probe.regression(), torch.Tensor.pin_memory if probe.cuda else torch.clone
    staging = pin(torch.empty(128, 64))
    array = staging.numpy()

    def uploaded(step):
        return [pin(each.cpu()).to(probe.device, non_blocking=True) for each in data(step)]

    def fill(step):
        torch.get_device_module(probe.device).synchronize()  # The upload is over.
        array[:] = data(step)[0].cpu().numpy()

    def staged(step):
        fill(step)
        return staging, data(step)[1]

    probe.compare("non_blocking", Setup(mlp, uploaded))
    setup = Setup(Uploads, staged, before_backward=lambda step: fill(step + 1))
    probe.compare("refilled before backward", setup, doors=("wrap",), allowed=("audit_skipped",))


class Deep(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(width, 8)

    def forward(self, x):
        x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = x + block(x)
        return self.head(x)


def oom_in_audit(probe):
    """With a fifth more memory than torch.amp needs, fp32's pass does not fit. Training goes on."""
    shapes = {"activations": (8192, 1024, 12), "weights": (256, 2048, 8)}
    for label, (rows, width, depth) in shapes.items():
        batch = probe.randn(rows, width), probe.randn(rows, 8, seed=1)

        def train(door):
            reset_peak()
            run = probe.train(door, Setup(lambda: Deep(width, depth), lambda _: batch, steps=2))
            run.model = None
            return run

        exact = train("fp32").gradients[0]
        train("amp")
        limit = 1.2 * cuda.max_memory_reserved()
        for door in BOTH:
            with memory_limit(limit):
                run = train(door)
            error = max((relative(each, exact) for each in run.gradients), default=math.inf)
            problems = [*filter(None, [run.error]), *alarms(run, allowed=["audit_skipped"])]
            text = "; ".join(
                [f"[{label}] {door} {error:.2g} in {limit / 2**20:.0f} MiB", *problems]
            )
            probe.note(text, fault=error > 0.02 or bool(problems))


PROBES = (side_streams, pinned_inputs, oom_in_audit)
