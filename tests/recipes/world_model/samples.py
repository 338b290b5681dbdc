"""Tiny agents, environments and episode files for the world model's tests."""

import itertools

import gymnasium as gym
import numpy as np
import torch

from safetrain.recipes.world_model.agent import Agent
from safetrain.recipes.world_model.settings import AgentSettings, LossSettings, ModelSettings

SIZES = {
    "recurrent": 8,
    "blocks": 1,
    "latents": 2,
    "classes": 4,
    "units": 8,
    "layers": 1,
    "channels": 2,
    "bins": 21,
    "image_size": 8,
}
TINY = (
    *(f"model.{key}={value}" for key, value in SIZES.items()),
    "replay.length=3",
    "trainer.batch_size=4",
    "trainer.progress=false",
)
TINY_AGENT = (
    "recipe=dreamer",
    *TINY,
    "agent.horizon=2",
    "env.copies=2",
    "env.steps_per_update=3",
    "env.prefill=8",
    "env.eval_episodes=2",
    "env.time_limit=14",
)
# To follow TINY_AGENT.
TINY_OFFICIAL = ("preset=dreamer_official", "model.blocks=2", "model.image_size=16")


def tiny_agent(spaces, agent=(), **sizes):
    torch.manual_seed(0)
    model, settings = ModelSettings(**SIZES | sizes), AgentSettings(horizon=3, **dict(agent))
    return Agent(spaces, model, LossSettings(free_nats=0.0), settings)


def random_batch(spaces, length=4, size=3, side=8):
    shape = (length, size)
    batch = {
        "action": torch.rand(*shape, spaces.action_size),
        "reward": torch.randn(shape),
        "is_first": torch.zeros(shape, dtype=torch.bool),
        "is_terminal": torch.rand(shape) < 0.2,
    }
    if spaces.vector_size:
        batch["vector"] = torch.randn(*shape, spaces.vector_size)
    if spaces.image_channels:
        batch["image"] = torch.randint(256, (*shape, side, side, spaces.image_channels)).byte()
    return batch


class Echo(gym.Env):
    """Observes random members of any space, and insists on valid actions."""

    def __init__(self, observations, actions, reward=1.0):
        self.observation_space, self.action_space, self.reward = observations, actions, reward
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.received.append(action)
        return self.observation_space.sample(), self.reward, False, False, {}


class Lamp(gym.Env):
    """One of five switches lights a lamp, and the light is the reward."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return int(action == 3), float(action == 3), False, False, {}


class Clock(gym.Env):
    """Like a robot or a server, it does not go back when it is given an old seed."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)
    ticks = itertools.count()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([next(self.ticks)]), {}

    def step(self, action):
        return np.float32([next(self.ticks)]), 1.0, False, False, {}


class Flicker(gym.Env):
    """Like an Atari game, it draws one object in even frames and another in odd ones."""

    observation_space = gym.spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame = 0
        return self.render()[..., 0], {}

    def step(self, action):
        self.frame += 1
        return self.render()[..., 0], 5.0, False, False, {}

    def render(self):
        screen = np.zeros((16, 16, 3), np.uint8)
        screen[0, self.frame % 2] = self.frame % 256
        return screen


for kind in (Echo, Lamp, Clock, Flicker):
    gym.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)


def episode(length=12, seed=0):
    """DreamerV2's layout. The position moves by the action in the same row."""
    moves = np.random.default_rng(seed).integers(2, size=length)
    action = np.eye(2, dtype=np.float32)[moves]
    action[0] = 0
    return {
        "position": np.cumsum(action @ [-1.0, 1.0]),
        "action": action,
        "reward": np.arange(length, dtype=np.float32),
        "is_first": np.arange(length) == 0,
        "is_terminal": np.arange(length) == length - 1,
        "discount": np.ones(length),
    }


def as_chunk(steps):
    """Current DreamerV3's layout: a row's action, an index, was taken after its observation."""
    following = np.append(steps["action"].argmax(-1)[1:], 0).astype(np.int32)
    extras = {"stepid": np.zeros((len(following), 20), np.uint8), "dyn/deter": steps["action"]}
    return steps | extras | {"action": following}


def episode_folder(folder, count=4, convert=dict):
    folder.mkdir()
    for index in range(count):
        np.savez_compressed(folder / f"{index:03}.npz", **convert(episode(seed=index)))
    return folder
