"""The two Trainers: the whole agent in an environment, and its world model alone on recordings."""

import contextlib
import functools
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain import Trainer, optim

from . import open_loop, pictures
from .agent import Agent
from .environment import FALLBACK_TIME_LIMIT, Environment
from .experience import Experience, Player, play_episodes
from .recordings import Recordings
from .settings import DreamerConfig, OfflineConfig
from .spaces import Arrays, Steps, tensors
from .world_model import Metrics, WorldModel

logger = logging.getLogger("safetrain")

# The actor's and the critic's published Adam eps.
BEHAVIOUR_EPS = 1e-5
MAX_CURVE_POINTS = 2000


class DreamerTrainer(Trainer):
    """Plays a gymnasium environment, and trains on what it has played."""

    config: DreamerConfig
    model: Agent
    resumable_keys = ("env.eval_*", "env.max_frames", "env.steps_per_update", "replay.capacity")

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        # Each return with the frames that had been played by then.
        self.training_returns: list[tuple[int, float]] = []
        self.eval_returns: list[tuple[int, float]] = []

    def build_model(self) -> Agent:
        config = self.config
        with contextlib.closing(Environment(config.env, config.model.image_size)) as environment:
            spaces = environment.spaces
            logger.info(f"{config.env.id}: {spaces}; env.action_repeat={config.env.action_repeat}")
            _warn_of_surprises(environment)
        return Agent(spaces, config.model, config.loss, config.agent)

    def build_optimizers(self) -> dict[str, Optimizer]:
        agent, settings = self.model, self.config.agent
        model: Callable[..., Optimizer]
        behaviour: Callable[..., Optimizer]
        if settings.laprop:
            model = behaviour = self._laprop
        else:
            model = self.optimizer_for
            behaviour = functools.partial(self.optimizer_for, eps=BEHAVIOUR_EPS)
        critic = behaviour(agent.critic.network.parameters(), lr=settings.critic_lr)
        # As a hook it follows real updates only, and not dropped or accumulated batches.
        critic.register_step_post_hook(
            lambda *_: agent.critic.update_slow(settings.slow_critic_rate)
        )
        return {
            "world_model": model(agent.world_model.parameters()),
            "actor": behaviour(agent.actor.parameters(), lr=settings.actor_lr),
            "critic": critic,
        }

    def train_data(self) -> Experience:
        settings = self.config.trainer
        captured = type(self) is DreamerTrainer and self.device.type == "cuda"
        captured &= bool(settings.cuda_graph) and settings.strategy != "fsdp"
        player = Player(self.model, self.config, self.config.env.copies, captured=captured)
        self.experience = Experience(player, self.config, self._note_episode, self.world_size)
        return self.experience

    def build_schedulers(self) -> Any:
        if (frames := self.config.env.max_frames) is not None:
            self._fit_to_budget(frames)
        return super().build_schedulers()

    def compute_loss(self, batch: Steps) -> tuple[Tensor, Metrics]:
        return self.model(batch)

    def training_step(self, batch: Steps) -> Mapping[str, Any] | None:
        result = self.optimize(lambda: self.compute_loss(batch))
        if result is None:
            return None
        loss, metrics = result if isinstance(result, tuple | list) else (result, {})
        if self.config.replay.keep_states:
            self.experience.keep_states(metrics.pop("state"))
        return {"loss": loss, **metrics}

    def evaluate(self) -> dict[str, Any]:
        episodes, scores = self._play()
        score = statistics.fmean(scores)
        if self.config.task == "train":
            self._note_evaluation(score)
        windows = open_loop.windows(episodes, self.device)
        return {"eval_return": score, **_open_loop(self, self.model.world_model, windows)}

    def example_inputs(self) -> Iterable[tuple[Steps]]:
        episodes, _ = self._play()
        return [(open_loop.windows(episodes, self.device),)]

    def extra_state(self) -> dict[str, Any]:
        return {"returns": (self.training_returns, self.eval_returns)}

    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        if (curves := state.get("returns")) is None:  # Version 1 counts one rank's steps.
            unit = state.get("frames_per_step", self.experience.frames_per_step)
            saved = state["training_returns"], state["eval_returns"]
            curves = [[(round(x * unit), y) for x, y in each] for each in saved]
        self.training_returns, self.eval_returns = curves
        if self.config.trainer.max_epochs:
            self.config.trainer.max_epochs = self.experience.epochs

    def _laprop(self, parameters: Iterable[Tensor], **changes: Any) -> Optimizer:
        keys = ("lr", "betas", "eps", "weight_decay")
        options = {key: getattr(self.config.optimizer, key) for key in keys} | changes
        return optim.LaProp(parameters, **options, clip=self.config.agent.laprop_clip)

    def _fit_to_budget(self, frames: int) -> None:
        """Give the schedule and the progress bar the length that the budget allows."""
        settings = self.config.trainer
        updates = math.ceil(self.experience.batches_in_budget(frames) / settings.accumulate)
        self.total_steps = min(updates, settings.max_steps or updates)
        if self.total_steps < updates:
            logger.warning(
                f"env.max_frames={frames} is {updates:,} updates, and trainer.max_steps ends the "
                f"run after {self.total_steps:,}; set trainer.max_steps=null to play them all"
            )

    def _play(self) -> tuple[list[Arrays], list[float]]:
        env = self.config.env
        with contextlib.closing(Player(self.model, self.config, env.eval_episodes)) as player:
            episodes = play_episodes(player, explore=env.eval_explores)
            return episodes, [each.score for each in player.environments]

    def _note_episode(self, score: float) -> None:
        steps, frames = self.experience.env_steps, self.experience.frames
        self.log("episode", {"return": score, "env_steps": steps, "frames": frames})
        self.training_returns.append((frames, score))
        if len(self.training_returns) > MAX_CURVE_POINTS:
            del self.training_returns[1::2]

    def _note_evaluation(self, score: float) -> None:
        scores = [score] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(scores, score)
        frames, mean = self.experience.frames, statistics.fmean(scores)
        self.log("eval_episodes", {"return": mean, "frames": frames})
        self.eval_returns.append((frames, mean))
        curve = pictures.return_curve(self.training_returns, self.eval_returns)
        self.save_picture("returns", curve)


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
        return _open_loop(self, self.model, tensors(self.recordings.windows(), self.device))

    def example_inputs(self) -> Iterable[tuple[Steps]]:
        return [(tensors(self.recordings.windows(), self.device),)]


def _warn_of_surprises(environment: Environment) -> None:
    settings = environment.settings
    if not environment.has_own_limit:
        logger.warning(
            f"{settings.id} registers no time limit, so an episode ends after at most "
            f"{FALLBACK_TIME_LIMIT:,} frames; set env.time_limit to choose"
        )
    if settings.wrappers and not environment.repeats_itself():
        logger.warning(
            f"in env.wrappers, {settings.id} gives other steps for the same seed and actions. "
            "What a wrapper keeps between episodes, such as running statistics, is not shared "
            "with evaluation and is lost at a resume; remove such a wrapper"
        )


def _open_loop(trainer: Trainer, model: WorldModel, windows: Steps) -> Metrics:
    result = open_loop.predict(model, windows)
    for picture in pictures.open_loop_pictures(result):
        trainer.save_picture("open_loop", picture)
    return result.metrics
