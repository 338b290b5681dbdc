"""An fp32 script with models of every kind. It prints the dtypes in which each has computed."""

import gc
import json
import weakref

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain

WIDTH = 512
LARGE, SMALL = torch.randn(400, WIDTH), torch.randn(8, WIDTH)  # 1.05e8 and 2e6 multiply-adds.
seen = {}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.layer(x).tanh()


class OwnCall(Net):
    def __call__(self, x):
        return self.forward(x)


def bits(model, x, call=None):
    """16 or 32, by whether the result is exactly fp32's."""
    output = (call or model)(x)
    if output.requires_grad and model.training:
        output.square().mean().backward()
    layer = model.layer
    return (
        32 if torch.equal(output, nn.functional.linear(x, layer.weight, layer.bias).tanh()) else 16
    )


def series(model, *batches, call=None):
    return [bits(model, x, call) for x in batches]


small, large = Net(), Net()
seen["small"] = series(small, SMALL, SMALL, SMALL)
seen["large"] = series(large, LARGE, LARGE, SMALL)
seen["grows"] = series(Net(), SMALL, SMALL, LARGE, LARGE)
seen["own_call"] = series(OwnCall(), LARGE, LARGE)
with torch.autocast("cpu", enabled=False):
    seen["switched_off"] = series(large, LARGE) + series(large, LARGE, call=large.forward)
seen["eval"] = series(large.eval(), LARGE) + series(large.train(), LARGE)

model = Net()
with torch.no_grad():
    series(model, LARGE, LARGE)
model(LARGE)
seen["large_probes"] = series(model, SMALL, SMALL, SMALL)
model = Net()
model(SMALL)
seen["small_probe"] = series(model, LARGE, LARGE)

model = Net().requires_grad_(False).eval()
seen["frozen"] = series(model, LARGE, LARGE)
traced = torch.jit.trace(model, LARGE)
seen["traced"] = series(model, LARGE, LARGE, call=traced) + series(model, LARGE)
model = Net().requires_grad_(False).eval()
exported = torch.export.export(model, (LARGE,)).module()
seen["exported"] = series(model, LARGE, LARGE, call=exported) + series(model, LARGE, LARGE)

model = Net()
series(model, LARGE, LARGE)
seen["unwrapped"] = series(safetrain.unwrap(model), LARGE, LARGE)
seen["unwrapped_first"] = series(safetrain.unwrap(Net()), LARGE, LARGE)

held = Net()  # As an ODE solver holds it.
seen["held_anew"] = series(held, LARGE, LARGE, LARGE, call=lambda x: nn.Sequential(held)(x))

whole = Net()
with torch.no_grad():
    series(whole, LARGE, LARGE, call=whole.forward)
seen["probed_by_parts"] = series(whole, LARGE, LARGE)

for reentrant in (False, True):
    model, x = Net(), LARGE.clone().requires_grad_()

    def twice(x, model=model):
        outputs = [checkpoint(model, x, use_reentrant=reentrant) for _ in range(2)]
        return sum(outputs) / 2

    seen[f"checkpoint_{reentrant}"] = series(model, x, x, call=twice)[1:]


class Checkpointed(Net):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


seen["checkpoint_inside"] = series(Checkpointed(), LARGE, LARGE)
kept = Checkpointed()
with torch.autocast("cpu", enabled=False):
    seen["checkpoint_switched_off"] = series(kept, LARGE, LARGE, LARGE)

narrow, x = Net().bfloat16(), SMALL.bfloat16()
narrow.layer.weight.requires_grad_(False)
narrow(x).sum().backward()
with torch.autocast("cpu", enabled=False):
    expected = nn.functional.linear(x.float(), narrow.layer.weight.float(), narrow.layer.bias)
    seen["partly_widened"] = torch.equal(narrow(x), expected.tanh())

resumed = Net().bfloat16()
resumed.load_state_dict(Net().state_dict(), assign=True)  # As a run of a bf16 model has saved it.
resumed(x).sum().backward()
seen["assigned_masters"] = resumed.layer.weight.grad is not None

agent = nn.ModuleDict({"critic": Net()})
series(agent.critic, SMALL)

weight = weakref.ref(model.layer.weight)
del model, twice
gc.collect()
seen["freed"] = weight() is None
print(json.dumps(seen))
