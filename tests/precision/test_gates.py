import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from safetrain import MixedPrecision
from safetrain.precision.rules import gates
from tests.guard.rigs import relative_error

GATES = {
    "SiLU": lambda h: h * h.sigmoid(),
    "quick GELU": lambda h: torch.sigmoid(1.702 * h) * h,
    "gated linear unit": lambda h: h[:, :4].mul(h[:, 4:].sigmoid()),
    "squeeze-excite": lambda h: h * h[:, 0].sigmoid()[:, None].expand_as(h),
}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("gradients", [True, False])
def test_confident_scores_do_not_tie(gradients, dtype):
    logits = torch.arange(6, 13, 0.25).to(torch.float16 if dtype == "fp16" else torch.bfloat16)
    with torch.set_grad_enabled(gradients), MixedPrecision(nn.Identity(), dtype=dtype).autocast():
        scores = nn.Sigmoid()(logits)
    assert (scores.diff() > 0).all()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", GATES)
def test_a_gate_keeps_16_bits_and_fp32s_gradients_of_both_orders(name, checkpointed):
    torch.manual_seed(0)
    model, x, seen = nn.Linear(4, 8), torch.randn(16, 4, requires_grad=True), []

    def loss():
        h, gate = model(x), GATES[name]
        y = checkpoint(gate, h, use_reentrant=False) if checkpointed else gate(h)
        seen.append(y.dtype)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y.square().mean() + slope.square().mean()

    (expected,) = torch.autograd.grad(loss(), model.weight)
    precision = MixedPrecision(model, audit_every=0)
    precision.backward(loss)
    assert seen[-1] is torch.float16 and relative_error(model.weight.grad, expected) < 5e-3


@pytest.mark.parametrize("name", GATES)
def test_a_gate_keeps_no_fp32_activation_for_backward(name):
    h = torch.randn(64, 8, dtype=torch.float16, requires_grad=True)
    with MixedPrecision(nn.Identity()).autocast():
        before = {StorageWeakRef(each) for each in gates._sigmoids}
        y = GATES[name](h)
        kept = sum(each.size() for each in gates._sigmoids if StorageWeakRef(each) not in before)
    assert y.requires_grad and kept <= 64 * 4  # One number for each row.
