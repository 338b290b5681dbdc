"""The agent at play: exploring to fill the replay buffer, and whole episodes for evaluation."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safetrain.errors import ConfigError, DivergenceError

from .agent import Agent
from .captured_acting import CapturedActing
from .environment import Environment
from .replay import Places, Replay
from .rssm import State
from .settings import DreamerConfig
from .spaces import Arrays, Steps, stack, tensors

logger = logging.getLogger("safetrain")

# Of an evaluation's episode, for the open-loop error. A whole Atari game would be 330 MB.
MAX_KEPT_STEPS = 2000


class Player:
    """The agent in several environments at once, which share each of its forward passes.

    One that is ``captured`` explores from a CUDA graph, which only this recipe's own agent can.
    """

    def __init__(
        self, agent: Agent, config: DreamerConfig, copies: int, *, captured: bool = False
    ) -> None:
        self.agent, self._captured = agent, captured
        self._graph: CapturedActing | None = None
        self.environments = [
            Environment(config.env, config.model.image_size) for _ in range(copies)
        ]
        self.device = next(agent.parameters()).device
        self.state: State | None = None
        self._keeps_states = config.replay.keep_states
        self.packed_state: np.ndarray

    @property
    def latest(self) -> Arrays:
        return stack([environment.latest for environment in self.environments])

    def reset(self) -> None:
        for environment in self.environments:
            environment.reset(_new_seed())

    def choose(self, *, explore: bool) -> list[tuple[Environment, list[float]]]:
        """Each environment, with the action for its latest step."""
        act, latest = functools.partial(self._act, explore=explore), self.latest
        if self._captured and explore and self.state is not None:
            self._graph = self._graph or CapturedActing(act, tensors(latest), self.state)
            both, self.state = self._graph(tensors(latest), self.state)
        else:
            both, self.state = act(tensors(latest, self.device), self.state)
        # One read brings both: it is the only wait for the device in a step of play.
        size = latest["action"].shape[-1]
        chosen, self.packed_state = np.split(both.numpy(force=True), [size], -1)
        if not np.isfinite(chosen).all():
            raise DivergenceError("the agent's action is not finite; lower the learning rates")
        return list(zip(self.environments, chosen.tolist(), strict=True))

    def close(self) -> None:
        for environment in self.environments:
            environment.close()

    def _act(self, step: Steps, state: State | None, *, explore: bool) -> tuple[Tensor, State]:
        """The actions, with the packed state beside them if that is kept, and the state."""
        actions, state = self.agent.act(step, state, explore=explore)
        packed = [self.agent.world_model.rssm.pack(state)] if self._keeps_states else []
        return torch.cat([actions, *packed], -1), state


class Experience:
    """Training batches. Before each, the agent plays ``env.steps_per_update`` steps.

    They end where the next would take the frames of all ``ranks`` past ``env.max_frames``.
    """

    def __init__(
        self,
        player: Player,
        config: DreamerConfig,
        on_episode: Callable[[float], None],
        ranks: int = 1,
    ) -> None:
        self.player, self.config, self.on_episode = player, config, on_episode
        self.replay = Replay(config.replay.capacity, len(player.environments))
        self.env_steps = 0
        # As papers count them: every step is worth its repeats, even one that only resets.
        self.frames, self.frames_per_step = 0, config.env.action_repeat * ranks
        # Copies step together, so play can run ahead of what a batch has asked for.
        self._steps_due = config.env.prefill
        self._drawn: Places
        self._budgets_spent = 0

    def __iter__(self) -> Iterator[Steps]:
        env = self.config.env
        if not len(self.replay):
            self.player.reset()
            self._store()
        while self._has_frames_for_batch():
            for _ in range(self._rounds_before_batch()):
                self._play()
            self._steps_due += env.steps_per_update
            yield tensors(self._sample())
        self._budgets_spent += 1

    @property
    def epochs(self) -> int:
        """To the Trainer each budget is an epoch: those spent, and one that has frames left."""
        return max(1, self._budgets_spent + self._has_frames_for_batch())

    def batches_in_budget(self, frames: int) -> int:
        """How many batches a run of ``frames`` has, at the present settings."""
        env = self.config.env
        if frames < (least := self._frames_before_batch()):
            raise ConfigError(
                f"env.max_frames is {frames:,}, and the first batch needs {least:,}; raise it, or "
                "lower env.prefill, env.copies or replay.length"
            )
        steps = frames // (self.frames_per_step * env.copies) * env.copies
        return (steps - env.prefill) // env.steps_per_update

    def keep_states(self, states: Tensor) -> None:
        """Store the states that training found for the last batch, in place of older ones."""
        rows, streams = self._drawn
        self.replay.write("state", Places(rows[1:], streams), states.numpy(force=True))

    def state_dict(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "frames": self.frames,
            "budgets_spent": self._budgets_spent,
            "steps_due": self._steps_due,
            "replay": self.replay.state_dict(),
            "agent_state": list(self.player.state or ()),
            "episodes": [environment.state_dict() for environment in self.player.environments],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        player = self.player
        self.env_steps, self._steps_due = state["env_steps"], state["steps_due"]
        self.frames = state.get("frames", self.env_steps * self.frames_per_step)
        self._budgets_spent = state.get("budgets_spent", 0)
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

    def _rounds_before_batch(self) -> int:
        """How often all copies have to step before the next batch."""
        steps = self._steps_due + self.config.env.steps_per_update - self.env_steps
        rows = self.config.replay.span - max(1, len(self.replay))
        return max(0, rows, math.ceil(steps / self.replay.streams))

    def _frames_before_batch(self) -> int:
        return self._rounds_before_batch() * self.replay.streams * self.frames_per_step

    def _has_frames_for_batch(self) -> bool:
        return self.frames + self._frames_before_batch() <= (self.config.env.max_frames or math.inf)

    def _sample(self) -> Arrays:
        size, settings = self.config.trainer.batch_size, self.config.replay
        self._drawn = self.replay.draw(size, settings.span, newest_first=settings.newest_first)
        batch = self.replay.read(self._drawn)
        if not settings.keep_states:
            return batch
        start = batch.pop("state")[0].astype(np.float32)
        return {key: value[1:] for key, value in batch.items()} | {"state": start}

    def _play(self) -> None:
        choices = self.player.choose(explore=True)
        if self.config.replay.keep_states:
            self.replay.write("state", self.replay.newest, self.player.packed_state)
        for environment, action in choices:
            self.env_steps += 1
            self.frames += self.frames_per_step
            if environment.done:
                environment.reset(_new_seed())
                continue
            environment.step(action)
            if environment.done:
                self.on_episode(environment.score)
        self._store()

    def _store(self) -> None:
        steps, sizes = self.player.latest, self.config.model
        if self.config.replay.keep_states:
            # Filled in when the agent has seen the step. The GRU's entries lie between -1 and 1.
            shape = (self.replay.streams, sizes.recurrent + sizes.latents)
            steps["state"] = np.zeros(shape, np.float16)
        self.replay.extend(stack([steps]))


def play_episodes(player: Player, *, explore: bool = False) -> list[Arrays]:
    """Plays an episode in each environment, and returns its first steps."""
    player.reset()
    steps = {environment: [environment.latest] for environment in player.environments}
    while not all(environment.done for environment in steps):
        for environment, action in player.choose(explore=explore):
            if not environment.done:
                environment.step(action)
                if len(steps[environment]) < MAX_KEPT_STEPS:
                    steps[environment].append(environment.latest)
    return [stack(episode) for episode in steps.values()]


def _new_seed() -> int:
    """From torch's random stream, which the Trainer seeds per rank and checkpoints."""
    return int(torch.randint(2**31 - 1, ()))
