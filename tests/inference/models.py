"""Small models that fp16 breaks in known places."""

import torch
from torch import nn


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.double().norm())


def mlp():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)]
    return nn.Sequential(*layers).eval()


def inputs(scale=1.0, seed=1):
    return scale * torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))


class Loud(nn.Module):
    """The output of ``loud`` peaks at ``peak``, and a norm brings it back."""

    def __init__(self, peak=3e5):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.loud = nn.Linear(8, 32), nn.Linear(32, 32)
        self.norm, self.last = nn.LayerNorm(32), nn.Linear(32, 4)
        with torch.no_grad():
            self.first.weight *= 100
            self.loud.weight *= peak / self.loud(self.first(inputs())).abs().max()

    def forward(self, x):
        return self.last(self.norm(self.loud(self.first(x))))


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    """``function``, as module 1, between two linear layers."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8, bias=False), Lambda(function), nn.Linear(8, 4))


class Angles(nn.Module):
    """Finite in fp16, and wrong: its angles are in the thousands."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.angles, self.mix, self.last = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)
        with torch.no_grad():
            self.angles.weight *= 1000

    def forward(self, x):
        return self.last(self.mix(self.angles(x).sin()))


class Restless(nn.Module):
    """Changes all that a forward pass can: buffers, a weight, its input and the random stream."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm, self.dropout = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.linear.weight.data.mul_(0.5)
        y = self.dropout(self.norm(self.linear(x.mul_(2))))
        return y + torch.randn_like(y)


def assert_untouched_by(function):
    model, x = Restless().train(), inputs()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    stream = torch.get_rng_state()
    result = function(model, [x])
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert torch.equal(x, inputs())
    assert torch.equal(torch.get_rng_state(), stream)
    assert all(each.training and "forward" not in vars(each) for each in model.modules())
    assert all(each.requires_grad for each in model.parameters())
    return result


class Tempered(nn.Module):
    """Has state that safetensors cannot hold."""

    def __init__(self, temperature=1.0, gain=1.0, layout=torch.sparse_coo):
        super().__init__()
        self.temperature = temperature
        self.register_buffer("mixing", (gain * torch.eye(8)).to_sparse(layout=layout))

    def forward(self, x):
        return torch.sparse.mm(self.mixing, x.T).T / self.temperature

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]
