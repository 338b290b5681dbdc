"""Every public name, signature and config key of release d0405fe is still there."""

import json
from pathlib import Path

import pytest

from tests.releases import surface

OLD = Path(__file__).parent / "d0405fe"
NAMES, SETTINGS = (json.loads((OLD / f"{name}.json").read_text()) for name in ("names", "settings"))
# Users get these from a function, and the manual gave no way to construct one.
RESULTS = ("safetrain.HalfModel", "safetrain.Diagnosis")
# Defaults that have changed on purpose, by recipe. CHANGELOG.md has the step back for each.
CARTPOLE = {
    "env.copies": 32,
    "env.steps_per_update": 32,
    "loss.continuation": 10,
    "loss.free_nats": 0,
    "loss.dynamics": 1,
    "loss.representation": 0.3,
    "agent.discount": 0.97,
    "agent.entropy": 0.02,
    "agent.imagine_last": 12,
    "trainer.max_steps": 700,
}
CHANGED = {
    "recipe=dreamer": CARTPOLE,
    "recipe=dreamer model=size12m": CARTPOLE,
    "recipe=dreamer_offline": {"replay.capacity": 10**9},
}


@pytest.mark.parametrize("name", NAMES)
def test_an_old_call_still_binds_with_its_defaults(name):
    member, old = surface.find(name), NAMES[name]
    if old is None or name in RESULTS:
        assert member is not None
        return
    new = surface.parameters(member)
    assert [each for each in old if each not in new] == []
    positional = [each for each in old if "POSITIONAL" in each[1]]
    assert new[: len(positional)] == positional
    added = [each for each in new if each not in old and not each[1].startswith("VAR_")]
    assert [each for each in added if each[2] is None] == []


@pytest.mark.parametrize("command", SETTINGS)
def test_a_command_gives_every_key_its_old_value(command):
    found, old = surface.settings(command), SETTINGS[command] | CHANGED.get(command, {})
    assert {key: found.get(key, "absent") for key in old} == old
