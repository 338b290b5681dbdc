"""Crafter as a gymnasium environment. Its package speaks only the old gym's interface."""

from typing import Any

import crafter
import gymnasium as gym
import numpy as np


class _Game(crafter.Env):
    def _balance_chunk(self, chunk: Any, objs: Any) -> None:
        # The game picks a creature to remove from a set, whose order follows memory addresses.
        # In a fixed order the odds are the same, and a seed gives the same episode again.
        super()._balance_chunk(chunk, sorted(objs, key=lambda creature: tuple(creature.pos)))


class Crafter(gym.Env[np.ndarray, Any]):
    """Takes the arguments of ``crafter.Env``. The seed of each reset makes its world."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._game = _Game(seed=0, **options)
        self.observation_space = gym.spaces.Box(
            0, 255, self._game.observation_space.shape, np.uint8
        )
        self.action_space = gym.spaces.Discrete(self._game.action_space.n)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._game = _Game(seed=int(self.np_random.integers(2**31 - 1)), **self._options)
        return self._game.reset(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        image, reward, done, info = self._game.step(action)
        died = info["discount"] == 0
        info["player_pos"] = info["player_pos"].copy()  # gymnasium warns of a shared object.
        return image, reward, died, bool(done) and not died, info
