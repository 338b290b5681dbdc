"""The two Trainers: the whole agent in an environment, and its world model alone on recordings."""

import contextlib
import functools
import logging
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain import Trainer

from . import open_loop, pictures
from .agent import Agent
from .environment import Environment
from .experience import Experience, Player, play_episodes
from .recordings import Recordings
from .settings import DreamerConfig, OfflineConfig
from .spaces import Arrays, Steps
from .world_model import Metrics, WorldModel

logger = logging.getLogger("safetrain")

# The actor's and the critic's published Adam eps.
BEHAVIOUR_EPS = 1e-5
MAX_CURVE_POINTS = 2000


class DreamerTrainer(Trainer):
    """Plays a gymnasium environment, and trains on what it has played."""

    config: DreamerConfig
    model: Agent
    resumable_keys = ("env.eval_episodes", "env.steps_per_update", "replay.capacity")

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.training_returns: list[tuple[int, float]] = []
        self.eval_returns: list[tuple[int, float]] = []

    def build_model(self) -> Agent:
        config = self.config
        with contextlib.closing(Environment(config.env, config.model.image_size)) as environment:
            spaces = environment.spaces
        logger.info(f"{config.env.id}: {spaces}; env.action_repeat={config.env.action_repeat}")
        return Agent(spaces, config.model, config.loss, config.agent)

    def build_optimizers(self) -> dict[str, Optimizer]:
        agent, settings = self.model, self.config.agent
        behaviour = functools.partial(self.optimizer_for, eps=BEHAVIOUR_EPS)
        critic = behaviour(agent.critic.network.parameters(), lr=settings.critic_lr)
        # As a hook it follows real updates only, and not dropped or accumulated batches.
        critic.register_step_post_hook(
            lambda *_: agent.critic.update_slow(settings.slow_critic_rate)
        )
        return {
            "world_model": self.optimizer_for(agent.world_model.parameters()),
            "actor": behaviour(agent.actor.parameters(), lr=settings.actor_lr),
            "critic": critic,
        }

    def train_data(self) -> Experience:
        player = Player(self.model, self.config, self.config.env.copies)
        self.experience = Experience(player, self.config, self._note_episode)
        return self.experience

    def compute_loss(self, batch: Steps) -> tuple[Tensor, Metrics]:
        return self.model(batch)

    def evaluate(self) -> dict[str, Any]:
        episodes, scores = self._play()
        score = statistics.fmean(scores)
        if self.config.task == "train":
            self.eval_returns.append((self.experience.env_steps, score))
            curve = pictures.return_curve(self.training_returns, self.eval_returns)
            self.save_picture("returns", curve)
        return {"eval_return": score, **_open_loop(self, self.model.world_model, episodes)}

    def example_inputs(self) -> Iterable[tuple[Steps]]:
        episodes, _ = self._play()
        return [(open_loop.windows(episodes, self.device),)]

    def extra_state(self) -> dict[str, Any]:
        return {"training_returns": self.training_returns, "eval_returns": self.eval_returns}

    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        self.training_returns, self.eval_returns = state["training_returns"], state["eval_returns"]

    def _play(self) -> tuple[list[Arrays], list[float]]:
        copies = self.config.env.eval_episodes
        with contextlib.closing(Player(self.model, self.config, copies)) as player:
            return play_episodes(player), [each.score for each in player.environments]

    def _note_episode(self, score: float) -> None:
        self.log("episode", {"return": score, "env_steps": self.experience.env_steps})
        self.training_returns.append((self.experience.env_steps, score))
        if len(self.training_returns) > MAX_CURVE_POINTS:
            del self.training_returns[1::2]


class OfflineTrainer(Trainer):
    """Trains a world model on a folder of episodes."""

    config: OfflineConfig
    resumable_keys = ("data.train", "data.eval", "replay.capacity")

    @functools.cached_property
    def recordings(self) -> Recordings:
        return Recordings(self.config)

    def build_model(self) -> nn.Module:
        return WorldModel(self.recordings.spaces, self.config.model, self.config.loss)

    def train_data(self) -> Recordings:
        return self.recordings

    def compute_loss(self, batch: Steps) -> tuple[Tensor, Metrics]:
        loss, metrics, _ = self.model(batch)
        return loss, metrics

    def evaluate(self) -> Metrics:
        return _open_loop(self, self.model, self.recordings.held_out)

    def example_inputs(self) -> Iterable[tuple[Steps]]:
        return [(open_loop.windows(self.recordings.held_out, self.device),)]


def _open_loop(trainer: Trainer, model: WorldModel, episodes: Sequence[Arrays]) -> Metrics:
    result = open_loop.predict(model, open_loop.windows(episodes, trainer.device))
    for picture in pictures.open_loop_pictures(result):
        trainer.save_picture("open_loop", picture)
    return result.metrics
