"""Gymnasium environments behind the one form of step that the agent knows."""

import math
import os
from typing import Any

import gymnasium as gym
import numpy as np

from safetrain.errors import ConfigError

from .observations import PIXEL_RANGES, as_pixels, has_image_shape, merge
from .settings import EnvSettings
from .spaces import Arrays, Spaces
from .suites import import_suite
from .wrappers import Score, one_line, wrapped

# For an environment that registers no limit, in which an evaluation might never end.
FALLBACK_TIME_LIMIT = 1000
MAX_CHOICES = 4096
# Enough for a wrapper's running statistics to have moved.
PROBE_STEPS = 3


class Actions:
    """Turns the agent's action, one-hot or in [-1, 1], into a member of an action space."""

    def __init__(self, space: gym.Space[Any]) -> None:
        self.space = space
        if isinstance(space, gym.spaces.Box):
            bounded = space.bounded_below & space.bounded_above
            self.low = np.where(bounded, space.low, -1.0)
            self.high = np.where(bounded, space.high, 1.0)
            self.discrete, self.size = False, self.low.size
            return
        # Several discrete choices are one choice among their combinations.
        if isinstance(space, gym.spaces.Discrete):
            self.low, counts = np.asarray(space.start), np.asarray(space.n)
        elif isinstance(space, gym.spaces.MultiDiscrete):
            self.low, counts = space.start, space.nvec
        elif isinstance(space, gym.spaces.MultiBinary):
            self.low, counts = np.zeros(space.shape, int), np.full(space.shape, 2)
        else:
            raise ConfigError(f"env.id has the action space {space}; wrap it as Box or Discrete")
        self.counts = counts.ravel().tolist()
        self.discrete, self.size = True, math.prod(self.counts)
        if self.size > MAX_CHOICES:
            raise ConfigError(f"env.id has {self.size:,} actions; the limit is {MAX_CHOICES:,}")

    def decode(self, action: np.ndarray) -> Any:
        if self.discrete:
            choices = np.unravel_index(action.argmax(), self.counts)
            value = self.low + np.reshape(choices, self.low.shape)
        else:
            value = self.low + (action.reshape(self.low.shape) + 1) / 2 * (self.high - self.low)
        if isinstance(self.space, gym.spaces.Discrete):
            return int(value)
        return np.asarray(value, dtype=self.space.dtype)


class Environment:
    """One environment and its episode in progress.

    An episode is known by its seed and its actions. That is all that a checkpoint holds of it, so
    no simulator's objects are ever pickled.
    """

    def __init__(self, settings: EnvSettings, image_size: int) -> None:
        self.settings = settings
        self.image_size = image_size
        self._score = Score(_make(settings))
        self.env = _wrap(self._score, settings)
        self.has_own_limit = _has_time_limit(self.env)
        if not self.has_own_limit:
            self.env = gym.wrappers.TimeLimit(self.env, FALLBACK_TIME_LIMIT)
        self.actions = Actions(self.env.action_space)
        self.reset(seed=0)

    @property
    def spaces(self) -> Spaces:
        return Spaces.of(self.latest, discrete=self.actions.discrete)

    def reset(self, seed: int) -> None:
        """Start an episode; `latest` becomes its first step."""
        self.seed, self.score, self.done = seed, 0.0, False
        self.history: list[list[float]] = []
        observation, _ = self.env.reset(seed=seed)
        self._record(observation, [0.0] * self.actions.size, reward=0.0, is_terminal=False)

    def step(self, action: list[float]) -> None:
        """Take ``action``; `latest` becomes the step that it led to."""
        command, total = self.actions.decode(np.array(action)), 0.0
        self._score.total = 0.0
        for _ in range(self.settings.action_repeat):
            observation, reward, terminated, truncated, _ = self.env.step(command)
            total += float(reward)
            self.done = bool(terminated or truncated)
            if self.done:
                break
        self.score += self._score.total
        self.history.append(action)
        self._record(observation, action, reward=total, is_terminal=bool(terminated))

    def close(self) -> None:
        self.env.close()

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "actions": np.array(self.history), "latest": self.latest}

    def restore(self, state: dict[str, Any]) -> bool:
        """Play a saved episode again, and tell whether that led to the saved step.

        If not, the episode counts as over, so that a new one starts.
        """
        self.reset(state["seed"])
        for action in state["actions"].tolist():
            if self.done:
                return False
            self.step(action)
        same = all(np.array_equal(self.latest[key], state["latest"][key]) for key in self.latest)
        self.done |= not same
        return same

    def repeats_itself(self) -> bool:
        """Whether a few steps, played again, end in the same one, as `restore` needs them to."""
        self.reset(seed=1)
        while len(self.history) < PROBE_STEPS and not self.done:
            self.step([0.0] * self.actions.size)
        return self.restore(self.state_dict())

    def _record(
        self, observation: Any, action: list[float], reward: float, is_terminal: bool
    ) -> None:
        settings = self.settings
        if settings.pixels and not settings.wrappers:
            parts = [self._render()]
        else:
            parts = _parts(self.env.observation_space, observation, settings)
        rows = merge([part[None] for part in parts], self.image_size)
        self.latest: Arrays = {key: value[0] for key, value in rows.items()} | {
            "action": np.array(action, np.float32),
            "reward": np.array(reward, np.float32),
            "is_first": np.array(not self.history),
            "is_terminal": np.array(is_terminal),
        }
        # Once in the buffer, one such value would spoil batches for as long as it stays there.
        if not all(np.isfinite(value).all() for value in self.latest.values()):
            raise ConfigError(
                f"{self.settings.id} gave a non-finite observation or reward at step "
                f"{len(self.history)} of the episode with seed {self.seed}; fix the environment"
            )

    def _render(self) -> np.ndarray:
        try:
            return np.asarray(self.env.render())
        except Exception as error:  # A missing package, or no graphics library on a server.
            cause = one_line(error)
            raise ConfigError(f"env.pixels=true cannot draw {self.settings.id}: {cause}") from error


def _make(settings: EnvSettings) -> gym.Env[Any, Any]:
    import_suite(settings.id)
    if settings.pixels:
        # Frames need no window, and pygame prints errors when it looks for one on a server.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    options = (
        {**settings.kwargs, "render_mode": "rgb_array"} if settings.pixels else settings.kwargs
    )
    try:
        env = gym.make(settings.id, max_episode_steps=settings.time_limit, **options)
    except Exception as error:  # Environments refuse their arguments in every way, assert too.
        raise ConfigError(f"env.id={settings.id} cannot be made: {one_line(error)}") from error
    if settings.pixels and "rgb_array" not in env.metadata.get("render_modes", ()):
        raise ConfigError(f"{settings.id} has no rgb_array render mode; set env.pixels=false")
    return env


def _wrap(env: gym.Env[Any, Any], settings: EnvSettings) -> gym.Env[Any, Any]:
    # Wrappers have to see the frames. Without any, only those that the agent sees are drawn.
    frames = ["AddRenderObservation"] if settings.pixels and settings.wrappers else []
    for entry in [*frames, *settings.wrappers]:
        env = wrapped(env, entry)
    return env


def _has_time_limit(env: gym.Env[Any, Any]) -> bool:
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return isinstance(env, gym.wrappers.TimeLimit)


def _parts(space: gym.Space[Any], observation: Any, settings: EnvSettings) -> list[np.ndarray]:
    """The images, wrappers' stacks of them and flat vectors in an observation, however nested."""
    if isinstance(space, gym.spaces.Dict):
        pairs = [(space[key], observation[key]) for key in space.spaces]
        return [part for pair in pairs for part in _parts(*pair, settings)]
    if isinstance(space, gym.spaces.Tuple):
        pairs = list(zip(space, observation, strict=True))
        return [part for pair in pairs for part in _parts(*pair, settings)]
    if isinstance(space, gym.spaces.Box):
        is_stack = bool(settings.wrappers) and has_image_shape(space.shape[1:])
        if has_image_shape(space.shape) or is_stack:
            pixels = _pixels(space, np.asarray(observation), settings)
            if pixels is not None:
                return [pixels] if has_image_shape(space.shape) else list(pixels)
    if not space.is_np_flattenable:
        raise ConfigError(f"env.id observes {space}, which has no fixed size; wrap it as a Box")
    return [np.asarray(gym.spaces.flatten(space, observation))]


def _pixels(space: gym.spaces.Box, values: np.ndarray, settings: EnvSettings) -> np.ndarray | None:
    """``values`` as uint8, if the space's dtype or its bounds are those of a picture."""
    if space.dtype == np.uint8:
        return values.astype(np.uint8)
    bounds = (float(space.low.min()), float(space.high.max()))
    is_picture = settings.float_images and values.dtype.kind == "f" and bounds in PIXEL_RANGES
    # A value that is not finite stays one, to be reported.
    return as_pixels(values, *bounds) if is_picture and np.isfinite(values).all() else None
