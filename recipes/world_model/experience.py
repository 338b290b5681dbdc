"""The agent at play: exploring to fill the replay buffer, and whole episodes for evaluation."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from safetrain.errors import DivergenceError

from .agent import Agent
from .environment import Environment
from .replay import Replay
from .rssm import State
from .settings import DreamerConfig
from .spaces import Arrays, Steps, stack, tensors

logger = logging.getLogger("safetrain")


class Player:
    """The agent in several environments at once, which share each of its forward passes."""

    def __init__(self, agent: Agent, config: DreamerConfig, copies: int) -> None:
        self.agent = agent
        self.environments = [
            Environment(config.env, config.model.image_size) for _ in range(copies)
        ]
        self.device = next(agent.parameters()).device
        self.state: State | None = None

    @property
    def latest(self) -> Arrays:
        return stack([environment.latest for environment in self.environments])

    def reset(self) -> None:
        for environment in self.environments:
            environment.reset(_new_seed())

    def choose(self, *, explore: bool) -> list[tuple[Environment, list[float]]]:
        """Each environment, with the action for its latest step."""
        step = tensors(self.latest, self.device)
        actions, self.state = self.agent.act(step, self.state, explore=explore)
        chosen = actions.tolist()
        if not np.isfinite(chosen).all():
            raise DivergenceError("the agent's action is not finite; lower the learning rates")
        return list(zip(self.environments, chosen, strict=True))

    def close(self) -> None:
        for environment in self.environments:
            environment.close()


class Experience:
    """Endless training batches. Before each, the agent plays ``env.steps_per_update`` steps."""

    def __init__(
        self, player: Player, config: DreamerConfig, on_episode: Callable[[float], None]
    ) -> None:
        self.player, self.config, self.on_episode = player, config, on_episode
        self.replay = Replay(config.replay.capacity, len(player.environments))
        self.env_steps = 0
        # Copies step together, so play can run ahead of what a batch has asked for.
        self._steps_due = config.env.prefill

    def __iter__(self) -> Iterator[Steps]:
        config = self.config
        if not len(self.replay):
            self.player.reset()
            self._store()
        while True:
            self._steps_due += config.env.steps_per_update
            while self.env_steps < self._steps_due or len(self.replay) < config.replay.length:
                self._play()
            yield tensors(self.replay.sample(config.trainer.batch_size, config.replay.length))

    def state_dict(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "steps_due": self._steps_due,
            "replay": self.replay.state_dict(),
            "agent_state": list(self.player.state or ()),
            "episodes": [environment.state_dict() for environment in self.player.environments],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        player = self.player
        self.env_steps, self._steps_due = state["env_steps"], state["steps_due"]
        self.replay.load_state_dict(state["replay"])
        parts = [part.to(player.device) for part in state["agent_state"]]
        player.state = State(*parts) if parts else None
        pairs = zip(player.environments, state["episodes"], strict=True)
        if lost := sum(not environment.restore(saved) for environment, saved in pairs):
            logger.warning(
                f"{self.config.env.id} cannot be restored: in {lost} of {len(state['episodes'])} "
                "copies, the episode's seed and actions led to another observation. Those start "
                "new episodes; the replay buffer is kept"
            )

    def _play(self) -> None:
        for environment, action in self.player.choose(explore=True):
            self.env_steps += 1
            if environment.done:
                environment.reset(_new_seed())
                continue
            environment.step(action)
            if environment.done:
                self.on_episode(environment.score)
        self._store()

    def _store(self) -> None:
        self.replay.extend(stack([self.player.latest]))


def play_episodes(player: Player) -> list[Arrays]:
    """One episode in each environment, taking the actor's likeliest action at each step."""
    player.reset()
    steps = {environment: [environment.latest] for environment in player.environments}
    while not all(environment.done for environment in steps):
        for environment, action in player.choose(explore=False):
            if not environment.done:
                environment.step(action)
                steps[environment].append(environment.latest)
    return [stack(episode) for episode in steps.values()]


def _new_seed() -> int:
    """From torch's random stream, which the Trainer seeds per rank and checkpoints."""
    return int(torch.randint(2**31 - 1, ()))
