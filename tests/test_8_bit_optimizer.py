import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.cases.doors import DOORS
from tests.cases.usage import BEYOND_HALF, assert_matches_plain, weights


@pytest.mark.parametrize("door", DOORS)
def test_torchaos_adam_follows_its_fp32_run_through_an_overflow(door):
    optim = pytest.importorskip("torchao.optim")

    def loop(each):
        layers = nn.Linear(4, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
        model = nn.Sequential(*layers)
        optimizer = optim.Adam8bit(model.parameters(), lr=1e-3)
        precision, start, losses = each(model, optimizer), weights(model), []
        for step, x in enumerate(torch.randn(20, 32, 4)):
            optimizer.zero_grad()
            gain = BEYOND_HALF if step == 10 else 1
            losses.append(precision.backward(lambda: F.mse_loss(model(gain * x), x[:, :1].sin())))
            assert precision.step()
        assert optimizer.state[model[2].weight]["exp_avg"].codes.dtype is torch.uint8
        return {"movement": weights(model) - start, "losses": torch.stack(losses)}

    with torch.compiler.set_stance("force_eager"):  # Or torchao compiles its step, with g++.
        assert_matches_plain(loop, DOORS[door], 0.05)
