"""A 16-bit script's loss goes on working once its model returns fp32."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safetrain
from tests.launching import python

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def with_classes(loss, *shape):
    def call(prediction, target):
        scores = prediction.view(8, 4, *shape)
        return loss(scores, target.view_as(scores).argmax(1), weight=target[0])

    return call


LOSSES = {
    "mse": F.mse_loss,
    "huber": F.huber_loss,
    "binary": lambda prediction, target: F.binary_cross_entropy(prediction, target, target[0]),
    "classes": with_classes(F.cross_entropy),
    "pixels": with_classes(F.cross_entropy, 1, 1),
    "margin": with_classes(F.multi_margin_loss),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_CUDA)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LOSSES)
def test_a_16_bit_target_gives_what_an_fp32_one_does(name, dtype, device):
    found = []
    for target_dtype in (dtype, torch.float32):
        torch.manual_seed(0)
        model = safetrain.wrap(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()).to(device, dtype))
        x, target = torch.rand(2, 8, 4).to(device, dtype)
        loss = LOSSES[name](model(x), target.to(target_dtype))
        loss.backward()
        found.append((loss, model[0].weight.grad))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert found[0][1].any()


def test_a_loss_of_two_16_bit_tensors_stays_in_16_bits():
    safetrain.wrap(nn.Linear(2, 2).bfloat16())
    assert F.binary_cross_entropy(*torch.rand(2, 4).bfloat16()).dtype is torch.bfloat16


@pytest.mark.slow
def test_torch_is_changed_only_once_a_wrapped_model_has_been_cast():
    script = """
        import pytest, safetrain, torch
        from torch.nn.functional import binary_cross_entropy
        model, x = safetrain.wrap(torch.nn.Linear(2, 2)), torch.rand(4, 2).bfloat16()
        with pytest.raises(RuntimeError, match="dtype"):
            binary_cross_entropy(model(x.float()).sigmoid(), x)
        binary_cross_entropy(model.bfloat16()(x).sigmoid(), x).backward()
        print(model.weight.grad.any().item())
    """
    assert python("-c", textwrap.dedent(script)).stdout == "True\n"
