"""What release d013172 saved of a wrapped model opens whole, and trains on."""

import json
from pathlib import Path

import torch

import safetrain
from tests.releases import models

OLD = Path(__file__).parent / "d013172"


def assert_trains_on(model):
    reference, guard = models.loud(), safetrain.guard_of(model)
    reference.load_state_dict(torch.load(OLD / "wrapped-state-dict.pt"))
    assert guard.promoted == ["0"]
    for each in (model, reference):
        each(models.inputs()).square().mean().backward()
    torch.testing.assert_close(model[2].weight.grad, reference[2].weight.grad, rtol=0.01, atol=0.01)
    assert "promoted" not in [event.kind for event in guard.events]


def test_a_whole_model_is_still_wrapped_with_its_policy_and_its_promotion():
    model = torch.load(OLD / "wrapped-model.pt", weights_only=False)
    assert safetrain.guard_of(model).policy == safetrain.Policy(max_bad_steps=7)
    assert_trains_on(model)


def test_a_state_dict_brings_its_promotion():
    model = safetrain.wrap(models.loud())
    model.load_state_dict(torch.load(OLD / "wrapped-state-dict.pt"))
    assert_trains_on(model)


def test_a_guards_state_brings_its_scale_and_its_counters():
    model, state = models.loud(), json.loads((OLD / "precision-state.json").read_text())
    model.load_state_dict(torch.load(OLD / "wrapped-state-dict.pt"))
    guard = safetrain.guard_of(safetrain.wrap(model))
    guard.load_state_dict(state)
    assert guard.loss_scale == state["loss_scale"]["value"]
    assert guard.event_count == sum(state["events"].values()) > 0
    assert_trains_on(model)


def test_a_scaler_keeps_its_scale():
    assert torch.load(OLD / "scaler.pt", weights_only=False).scale(torch.ones(())) == 128
    of_a_script = torch.load(OLD / "script-scaler.pt", weights_only=False)["scaler"]
    assert of_a_script.scale(torch.ones(())) == 512


def test_a_half_model_still_repairs_and_its_unguarded_copy_still_casts():
    saved, reference = torch.load(OLD / "half-models.pt", weights_only=False), models.loud()
    reference.load_state_dict(torch.load(OLD / "wrapped-state-dict.pt"))
    assert saved["guarded"].fp32_modules == []
    for name, x in (("guarded", models.inputs()), ("unguarded", models.inputs() / 1e5)):
        torch.testing.assert_close(saved[name](x), reference(x), rtol=0, atol=5e-3)
