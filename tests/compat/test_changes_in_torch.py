"""A name that torch removes costs only the feature that needs it."""

import subprocess
import sys

PROGRAM = """
import torch
from torch import nn

weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])  # This imports torch's compiler, while it is still whole.
deprecated = vars(torch).pop("chain_matmul")
del torch._C._dynamo.eval_frame._FrameExecStrategy
del torch._amp_foreach_non_finite_check_and_unscale_

import safetrain

x = torch.full((2, 4), 1e6)
model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))
precision = safetrain.MixedPrecision(model)
assert precision.backward(lambda: model(x).mean()).isfinite() and precision.promoted == ["0"]
torch.chain_matmul = deprecated  # The compiler itself looks it up.
try:
    precision.backward(lambda: torch.compile(model, backend="eager")(x).mean())
except Exception as error:
    print(error)
safetrain.wrap(model)(x).mean().backward()
assert safetrain.guard_of(model).promoted == ["0"]

scaler = safetrain.GradScaler("cpu")
scaler.scale(weight.sum()).backward()
try:
    scaler.unscale_(optimizer)
except safetrain.SafetrainError as error:
    print(error)
"""


def test_an_eager_loop_survives_and_a_feature_that_cannot_says_so():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "_FrameExecStrategy for torch.compile" in result.stdout
    assert "_and_unscale_ for GradScaler" in result.stdout
