"""The attention kernels: their masks, their dropout, and the contexts that choose them."""

import contextlib
import functools
import math
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from tests.probes.probe import WITH_BF16
from tests.probes.recurrent import Recurrent
from tests.probes.training import Gained, Setup, mse, relative

MATH, EFFICIENT = SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION
FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION


class Attention(nn.Module):
    def __init__(self, size=64, heads=4, groups=4, mask=None, **options):
        super().__init__()
        self.size, self.parts = size, (heads, groups, groups)
        self.mask, self.options = mask, options
        self.qkv, self.out = nn.Linear(64, size * sum(self.parts)), nn.Linear(size * heads, 64)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, self.mask, **self.options)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.size)).transpose(1, 2).split(self.parts, 1)
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Flex(Attention):
    """Causal, over 128 positions."""

    def __init__(self, function, device, *, learnt_bias=False):
        super().__init__(size=16, heads=2, groups=2)
        self.function = function
        self.bias = nn.Parameter(torch.randn(128)) if learnt_bias else None
        self.blocks = flex.create_block_mask(_causal, None, None, 128, 128, device=device)

    def attend(self, q, k, v):
        bias = self.bias
        modified = None if bias is None else lambda score, b, h, i, j: score + bias[j]
        return self.function(q, k, v, modified, self.blocks)


def _causal(batch, head, query, key):
    return query >= key


def penalty_backend_switch(probe):
    """A gradient penalty, with torch's own advice: a context around the forward call only."""

    def penalty(switch):
        def loss(model, x, y):
            x = x.clone().requires_grad_()
            with switch():
                out = model(x)
            (slope,) = torch.autograd.grad((out.float() * y).sum(), x, create_graph=True)
            return slope.square().mean(), out

        return loss

    data, loss = probe.regression((4, 16, 64), (4, 16, 64)), penalty(lambda: sdpa_kernel(MATH))
    with probe.native_kernels():
        probe.compare("sdpa_kernel(MATH)", Setup(Attention, data, loss, steps=2))
    data = probe.regression((8, 6, 32), (8, 6, 64))
    loss = penalty(lambda: torch.backends.cudnn.flags(enabled=False))
    probe.compare("no cuDNN", Setup(lambda: Recurrent(nn.GRU), data, loss, steps=2))


def sdpa_masks(probe):
    """Each back end, chosen for the whole step. One sample's keys are all masked with -1e9."""
    keep = torch.arange(64) < torch.tensor([64, 40, 17, 3])[:, None, None, None]
    keep = keep.expand(4, 1, 64, 64).contiguous().to(probe.device)
    additive = torch.where(keep, 0.0, -1e9)
    empty = torch.cat([additive[:3], torch.full_like(additive[3:], -1e9)])

    def unpadded(model, x, y):  # As with padding, the loss leaves that sample out.
        out = model(x)
        return F.mse_loss(out[:3].float(), y[:3]), out

    cases = {"default, empty rows": ([CUDNN, FLASH, EFFICIENT, MATH], {"mask": empty})}
    if probe.cuda:
        cases |= {
            "flash, causal GQA": ([FLASH], {"is_causal": True, "groups": 2, "enable_gqa": True}),
            "efficient, -1e9": ([EFFICIENT], {"mask": additive}),
            "cuDNN, bool": ([CUDNN], {"mask": keep}),
            "cuDNN, -1e9": ([CUDNN], {"mask": additive}),
        }
    data = probe.regression((4, 64, 64), (4, 64, 64))
    for label, (backends, options) in cases.items():
        setup = Setup(lambda: Attention(**options), data, unpadded)
        with sdpa_kernel(backends):
            probe.compare(label, setup, reference={"around_forward": lambda: sdpa_kernel(MATH)})


def sdpa_dropout_audit(probe):
    """Each kernel draws its own masks. The efficient one takes a head of 20 in fp32 alone."""
    cases = {"head 64": {}, "head 20": {"size": 20}, "GQA": {"groups": 2, "enable_gqa": True}}
    for label, options in cases.items():
        setup = Setup(
            lambda: Gained(Attention(dropout_p=0.3, **options), 64),
            probe.regression((8, 32, 64), (8, 32, 64)),
            steps=4,
        )
        probe.compare(label, setup, doors=WITH_BF16)


def sdpa_dropout_replay(probe):
    """sdpa_kernel is around the forward only, so a replay in backward takes another kernel."""
    backends = (MATH, EFFICIENT, FLASH, CUDNN) if probe.cuda else (MATH,)
    contexts = {each.name: functools.partial(sdpa_kernel, each) for each in backends}
    for label, context in {"no context": contextlib.nullcontext, **contexts}.items():
        setup = Setup(
            lambda: Gained(Attention(dropout_p=0.3), 64),
            probe.regression((8, 32, 64), (8, 32, 64), gains=(1, 0.02)),
            around_forward=context,
        )
        reference = {"around_forward": contextlib.nullcontext}
        probe.compare(label, setup, doors=("wrap",), reference=reference)


def checkpoint_dropout(probe):
    """A recomputation must draw the masks of the pass that it repeats."""

    def build(call=None):
        options = {"batch_first": True, "norm_first": True}
        layer = nn.TransformerEncoderLayer(64, 2, 128, 0.3, "gelu", **options)
        return Gained(nn.Sequential(nn.Dropout(0.3), layer), 64, call)

    data = probe.regression((8, 32, 64), (8, 32, 64))
    for reentrant in (False, True):

        def inside(function, x):
            return checkpoint(function, x.detach().requires_grad_(), use_reentrant=reentrant)

        probe.compare(f"inside, reentrant={reentrant}", Setup(lambda: build(inside), data))

    def outside(model, x, y):
        return mse(functools.partial(checkpoint, model, use_reentrant=False), x, y)

    probe.compare("around the call", Setup(build, data, outside))


def _flex_anywhere(probe):
    """On a CPU, lifts flex_attention's refusal of a backward pass."""
    if probe.cuda:
        return contextlib.nullcontext()
    return mock.patch.object(flex, "_validate_device", lambda *tensors: None)


def _compare_flex(probe, label, function, **options):
    def eager():  # The fp32 reference is spared a compilation.
        return Flex(flex.flex_attention, probe.device, **options)

    data = probe.regression((2, 128, 64), (2, 128, 64))
    setup = Setup(lambda: Flex(function, probe.device, **options), data, steps=3, overflow_at=3)
    with _flex_anywhere(probe):
        probe.compare(label, setup, doors=("wrap",), reference={"build": eager})


def flex_eager(probe):
    """flex_attention has an autocast rule of its own, which must not reach into an fp32 place."""
    _compare_flex(probe, "causal", flex.flex_attention)
    _compare_flex(probe, "learnt bias", flex.flex_attention, learnt_bias=True)
    setup = Setup(
        lambda: nn.Sequential(Flex(flex.flex_attention, probe.device)),
        probe.regression((2, 128, 64), (2, 128, 64)),
        steps=1,
        policy={"fp32_modules": ["0"]},
    )
    with _flex_anywhere(probe):
        exact, found = probe.train("fp32", setup), probe.train("wrap", setup)
    error = math.inf if found.error else relative(found.gradients[0], exact.gradients[0])
    probe.note(f"an fp32 place differs from fp32 by {error:.1e}", fault=error > 2e-5)


def flex_compiled(probe):
    backend = "inductor" if probe.cuda else "aot_eager"
    compiled = torch.compile(flex.flex_attention, dynamic=False, backend=backend)
    _compare_flex(probe, "causal", compiled)


PROBES = (
    penalty_backend_switch,
    sdpa_masks,
    sdpa_dropout_audit,
    sdpa_dropout_replay,
    checkpoint_dropout,
    flex_eager,
    flex_compiled,
)
