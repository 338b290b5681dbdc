import json
import random

import pytest

from safetrain.precision.policy import LossScalePolicy
from safetrain.scaling.loss_scale import LossScale


def follow(scale, outcomes):
    """The value after each success (+) and overflow (-)."""
    values = []
    for outcome in outcomes:
        scale.succeeded() if outcome == "+" else scale.overflowed()
        values.append(scale.value)
    return values


@pytest.mark.parametrize(
    ("options", "outcomes", "values"),
    [
        ({"growth_interval": 2}, "+-+++", [8, 4, 4, 8, 8]),
        ({"growth_interval": 1, "max": 20}, "+++", [16, 20, 20]),
        ({"min": 3}, "---", [4, 3, 3]),
        ({"hysteresis": 2}, "-+---", [8, 8, 8, 4, 2]),
        ({"dynamic": False, "growth_interval": 1}, "+-", [8, 8]),
    ],
)
def test_the_scale_follows_its_policy(options, outcomes, values):
    assert follow(LossScale(LossScalePolicy(init=8, **options)), outcomes) == values


def test_it_goes_straight_to_a_scale_known_to_work():
    scale = LossScale(LossScalePolicy(init=1024))
    scale.overflowed(lower_to=2)
    assert scale.value == 2


def test_a_restored_scale_continues_alike():
    policy = LossScalePolicy(growth_interval=3, hysteresis=2)
    outcomes = random.Random(0).choices("++-", k=60)
    expected = follow(LossScale(policy), outcomes)
    for stop in range(30):
        first, second = LossScale(policy), LossScale(policy)
        follow(first, outcomes[:stop])
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert follow(second, outcomes[stop:]) == expected[stop:]
