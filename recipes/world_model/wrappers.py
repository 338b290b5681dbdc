"""The gymnasium wrappers of ``env.wrappers``, and those that the presets name there."""

import os
import sys
from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import hydra.utils
import numpy as np

from safetrain.errors import ConfigError

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def wrapped(env: gym.Env[Any, Any], entry: str | Mapping[str, Any]) -> gym.Env[Any, Any]:
    """``env`` in one entry of ``env.wrappers``: a name, or ``_target_`` and arguments."""
    arguments = dict(entry) if isinstance(entry, Mapping) else {"_target_": entry}
    name = arguments.pop("_target_", None)
    if not isinstance(name, str):
        raise ConfigError(f"env.wrappers has {entry}; write {{_target_: NAME, ARGUMENT: VALUE}}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        wrapper = hydra.utils.get_object(name) if "." in name else getattr(gym.wrappers, name)
        built = hydra.utils.instantiate(arguments, _convert_="all")
        # A config has no tuples, and gymnasium insists on them for shapes.
        built = {
            key: tuple(item) if isinstance(item, list) else item for key, item in built.items()
        }
        result = wrapper(env, **built)
    except Exception as error:  # gymnasium's own wrappers check their arguments with assert.
        raise ConfigError(f"env.wrappers: {name} cannot be applied: {one_line(error)}") from error
    if not isinstance(result, gym.Env):
        raise ConfigError(f"env.wrappers: {name} gave {type(result).__name__}, not an environment")
    return result


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class Score(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards that pass, before a wrapper further out clips or scales them."""

    total = 0.0

    def step(self, action: Any) -> Step:
        step = self.env.step(action)
        self.total += float(step[1])
        return step


class AtariFrames(gym.Wrapper[Any, Any, Any, Any]):
    """Starts after up to ``noops`` idle frames, and shows the brighter of the last two frames.

    Some games draw an object only in every other frame. Unlike gymnasium's AtariPreprocessing this
    skips none, so that ``env.action_repeat`` does, and frames are counted as papers count them.
    """

    def __init__(self, env: gym.Env[Any, Any], noops: int = 30) -> None:
        super().__init__(env)
        self.noops = noops

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._previous, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(self.noops + 1)):
            self._previous, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                self._previous, info = self.env.reset()
        return self._previous, info

    def step(self, action: Any) -> Step:
        frame, reward, terminated, truncated, info = self.env.step(action)
        shown, self._previous = np.maximum(frame, self._previous), frame
        return shown, reward, terminated, truncated, info
