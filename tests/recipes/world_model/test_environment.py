import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

import tests.recipes.world_model.samples  # noqa: F401 (registers the environments)
from safetrain.errors import ConfigError
from safetrain.recipes.world_model.environment import Actions, Environment
from safetrain.recipes.world_model.settings import EnvSettings
from safetrain.recipes.world_model.spaces import Spaces


def make(name, **settings):
    return Environment(EnvSettings(id=name, **settings), image_size=16)


def echo(observations, actions, **kwargs):
    return make("Echo-v0", kwargs={"observations": observations, "actions": actions, **kwargs})


def picture(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "vector", "channels"),
    [
        (Box(-1, 1, (2, 3), np.float64), 6, 0),
        (Box(-1, 1, ()), 1, 0),
        (Tuple([Discrete(5, start=2), MultiBinary(3)]), 8, 0),
        (picture(21, 16, 3), 0, 3),
        (picture(20, 20), 0, 1),
        (picture(4, 20, 20), 0, 4),
        (picture(7, 7, 3), 147, 0),
        (Dict(a=picture(16, 16, 3), b=Dict(c=picture(9, 9, 1), d=Discrete(4))), 4, 4),
    ],
)
def test_any_observation_becomes_one_vector_and_one_image(space, vector, channels):
    environment = echo(space, Discrete(2))
    environment.step([0.0, 1.0])
    assert environment.spaces == Spaces(vector, channels, 2, discrete=True)
    if channels:
        image = environment.latest["image"]
        assert (image.shape, image.dtype) == ((16, 16, channels), np.uint8)


@pytest.mark.parametrize(
    ("space", "count"),
    [(Discrete(3, start=-1), 3), (MultiDiscrete([2, 3], start=[1, 0]), 6), (MultiBinary(3), 8)],
)
def test_one_hot_actions_reach_every_member_of_a_discrete_space(space, count):
    actions = Actions(space)
    members = [actions.decode(row) for row in np.eye(actions.size)]
    assert all(space.contains(member) for member in members)
    assert len({str(member) for member in members}) == count == actions.size


def test_continuous_actions_span_the_bounds_that_exist():
    low, high = np.float32([[0.1, -np.inf]]), np.float32([[0.7, np.inf]])
    actions = Actions(Box(low, high))
    np.testing.assert_array_equal(actions.decode(np.array([-1.0, -1])), np.float32([[0.1, -1]]))
    np.testing.assert_array_equal(actions.decode(np.array([1.0, 0.5])), np.float32([[0.7, 0.5]]))


def test_repeated_actions_add_up_to_gymnasiums_own_episode():
    environment, reference = make("CartPole-v1", action_repeat=3), gym.make("CartPole-v1")
    environment.reset(seed=5)
    while not environment.done:
        environment.step([0.0, 1.0])
    reference.reset(seed=5)
    total, terminated = 0.0, False
    while not terminated:
        observation, reward, terminated, _, _ = reference.step(1)
        total += reward

    assert environment.score == total
    assert environment.latest["is_terminal"]
    np.testing.assert_array_equal(environment.latest["vector"], observation)


@pytest.mark.parametrize(("limit", "steps"), [(5, 5), (None, 1000)])
def test_a_time_limit_ends_an_episode_without_making_it_terminal(limit, steps):
    environment = make("Lamp-v0", time_limit=limit)
    while not environment.done:
        environment.step([1.0, 0, 0, 0, 0])
    assert len(environment.history) == steps
    assert not environment.latest["is_terminal"]


@pytest.mark.parametrize("name", ["Pendulum-v1", "CliffWalkingSlippery-v1"])
def test_a_restored_episode_goes_on_as_the_original_does(name):
    original, restored = make(name), make(name)
    actions = np.random.default_rng(0).random((12, original.actions.size)).tolist()
    original.reset(seed=7)
    for action in actions[:6]:
        original.step(action)
    assert restored.restore(original.state_dict())
    for action in actions[6:]:
        original.step(action)
        restored.step(action)
        np.testing.assert_equal(restored.latest, original.latest)
    assert restored.score == original.score


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make("CartPol-v1"), "CartPol-v1 cannot be made.*CartPole"),
        (lambda: make("no_such_package:Game-v0"), "no_such_package"),
        (lambda: make("CartPole-v1", kwargs={"gravty": 1}), "gravty"),
        (lambda: make("Lamp-v0", pixels=True), "render_mode"),
        (lambda: echo(Sequence(Discrete(2)), Discrete(2)), "no fixed size"),
        (lambda: echo(Discrete(2), Dict(a=Discrete(2))), "action space"),
        (lambda: echo(Discrete(2), MultiBinary(20)), "1,048,576 actions"),
        (lambda: echo(Discrete(2), Discrete(1), reward=np.nan).step([1.0]), "non-finite"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_an_unusable_environment_is_explained(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@pytest.mark.parametrize(("low", "high", "channels"), [(0, 1, 3), (0, 255, 3), (-3, 3, 0)])
def test_floats_within_the_bounds_of_pixels_are_a_picture(low, high, channels):
    spaces = {"observations": Box(low, high, (16, 16, 3), np.float32), "actions": Discrete(2)}
    environment = make("Echo-v0", kwargs=spaces, float_images=True)
    assert environment.spaces.image_channels == channels
    assert not channels or environment.latest["image"].std() > 60  # As of uniform bytes.
