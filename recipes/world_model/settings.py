"""The recipe's config keys. The recipes and the presets override these defaults."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetrain import Config
from safetrain.errors import ConfigError

# The replay buffer keeps a state in 16-bit floats, which count exactly up to here.
MAX_KEPT_CLASSES = 2048


@dataclass
class ModelSettings:
    """``model.``: the sizes of the networks, and the design of their layers."""

    recurrent: int = 512  # The GRU's width.
    blocks: int = 8  # Of the GRU's block-diagonal weights.
    latents: int = 32
    classes: int = 4
    units: int = 64
    layers: int = 3
    channels: int = 4
    bins: int = 255
    image_size: int = 64
    design: Literal["compact", "official"] = "compact"

    def __post_init__(self) -> None:
        _at_least(1, self, "model", "recurrent", "blocks", "latents", "units", "layers", "channels")
        _at_least(2, self, "model", "classes", "bins")
        divides = self.recurrent % self.blocks == 0
        _require(divides, "model.blocks", self.blocks, f"a divisor of {self.recurrent}")
        side = self.image_size
        if self.design == "compact":
            halves = side >= 8 and side.bit_count() == 1
            _require(halves, "model.image_size", side, "a power of two, at least 8")
        else:
            _require(side >= 16 and side % 16 == 0, "model.image_size", side, "a multiple of 16")
            shared = 4 * self.channels % self.blocks == 0
            _require(shared, "model.blocks", self.blocks, "a divisor of 4 times model.channels")


@dataclass
class LossSettings:
    """``loss.``: the weights of the world model's losses."""

    image: float = 1.0  # These four weigh the predictions.
    vector: float = 1.0
    reward: float = 1.0
    continuation: float = 1.0
    dynamics: float = 0.5  # These two weigh the KL terms.
    representation: float = 0.1
    free_nats: float = 1.0  # The floor of each KL term.

    def __post_init__(self) -> None:
        _at_least(0, self, "loss", *vars(self))


@dataclass
class AgentSettings:
    """``agent.``: how the actor and the critic learn in imagination."""

    actor_lr: float = 3e-5  # `optimizer.lr` is the world model's. These two Adams have eps 1e-5.
    critic_lr: float = 3e-5
    horizon: int = 15  # Imagined steps.
    imagine_last: int = 64  # From how many final steps of each sequence they start.
    discount: float = 0.997
    return_lambda: float = 0.95
    entropy: float = 3e-4  # The weight of the actor's entropy.
    slow_critic_rate: float = 0.02  # How fast the critic's regulariser follows it.
    predict_discount: bool = False  # Whether the continuation head learns the discount too.
    # The weight of the critic's loss on replayed steps, which also trains the world model.
    replay_critic: float = 0.0
    laprop: bool = False  # Whether the optimizer is LaProp.
    laprop_clip: float = 0.3  # A gradient's bound, as a share of its tensor's norm; 0 is off.

    def __post_init__(self) -> None:
        _at_least(1, self, "agent", "horizon", "imagine_last")
        _at_least(0, self, "agent", "actor_lr", "critic_lr", "entropy")
        _at_least(0, self, "agent", "replay_critic", "laprop_clip")
        if self.replay_critic:
            _at_least(2, self, "agent", "imagine_last")
        for key in ("discount", "return_lambda", "slow_critic_rate"):
            value = getattr(self, key)
            _require(0 <= value <= 1, f"agent.{key}", value, "between 0 and 1")


@dataclass
class ReplaySettings:
    """``replay.``: the steps that the buffer holds, and how sequences are drawn from it."""

    capacity: int = 1_000_000  # Steps in the buffer.
    length: int = 64  # Steps in each sequence of a batch.
    keep_states: bool = False  # Start a sequence from the model's stored state, and not from zero.
    newest_first: bool = False  # Train on each new stretch of steps ahead of the uniform draws.

    def __post_init__(self) -> None:
        _at_least(2, self, "replay", "length")
        _at_least(self.span, self, "replay", "capacity")

    @property
    def span(self) -> int:
        """The steps drawn for a sequence: its own, and the one whose state it starts from."""
        return self.length + self.keep_states


@dataclass
class EnvSettings:
    """``env.``: the gymnasium environment, and how much of it the agent plays."""

    id: str = "CartPole-v1"
    kwargs: dict[str, Any] = field(default_factory=dict)  # For `gymnasium.make`.
    pixels: bool = False  # Observe rendered frames instead.
    action_repeat: int = 1  # Frames for each action, outside all wrappers.
    time_limit: int | None = None  # Frames in an episode; null is the registered limit, or 1,000.
    copies: int = 16  # Environments that step together.
    steps_per_update: int = 16  # A rank's actions before each batch.
    prefill: int = 1024  # Further actions before the first batch.
    eval_episodes: int = 10  # For each rank.
    eval_explores: bool = False  # Whether evaluation samples its actions.
    wrappers: list[Any] = field(default_factory=list)
    max_frames: int | None = None
    float_images: bool = False  # Take floats within a picture's bounds as a picture.

    def __post_init__(self) -> None:
        _at_least(1, self, "env", "action_repeat", "copies", "steps_per_update", "eval_episodes")
        _at_least(0, self, "env", "prefill")
        limits = [key for key in ("time_limit", "max_frames") if getattr(self, key) is not None]
        _at_least(1, self, "env", *limits)


@dataclass
class DataSettings:
    """``data.``: folders of episode files."""

    train: Path | None = None
    eval: Path | None = None
    observations: tuple[str, ...] = ()
    by_shape: bool = False
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if span := self.pixel_range:
            _require(span[0] < span[1], "data.pixel_range", list(span), "[black, white]")


@dataclass
class WorldModelConfig(Config):
    """The keys that online and offline training share."""

    model: ModelSettings = field(default_factory=ModelSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    replay: ReplaySettings = field(default_factory=ReplaySettings)


@dataclass
class OfflineConfig(WorldModelConfig):
    """The keys of ``recipe=dreamer_offline``."""

    data: DataSettings = field(default_factory=DataSettings)

    def __post_init__(self) -> None:
        for key in ("keep_states", "newest_first"):
            value = getattr(self.replay, key)
            _require(not value, f"replay.{key}", value, "false, as no agent plays offline")


@dataclass
class DreamerConfig(WorldModelConfig):
    """The keys of ``recipe=dreamer``."""

    env: EnvSettings = field(default_factory=EnvSettings)
    agent: AgentSettings = field(default_factory=AgentSettings)

    def __post_init__(self) -> None:
        least, capacity = self.env.copies * self.replay.span, self.replay.capacity
        enough = f"at least {least}, a sequence for each of env.copies"
        _require(capacity >= least, "replay.capacity", capacity, enough)
        steps, name = self.trainer.max_steps, self.optimizer.name
        if self.env.max_frames is None:
            _require(steps is not None, "trainer.max_steps", steps, "set, or env.max_frames")
        else:
            self.trainer.max_epochs = 1  # The run ends with its data, and that with the budget.
        if self.replay.keep_states:
            fits = self.model.classes <= MAX_KEPT_CLASSES
            _require(fits, "model.classes", self.model.classes, f"at most {MAX_KEPT_CLASSES}")
        if target := self.optimizer._target_:
            _require(not self.agent.laprop, "agent.laprop", True, f"false, to train with {target}")
        _require(name != "sgd", "optimizer.name", name, "adam or adamw for Dreamer")


def _at_least(least: int, settings: object, group: str, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        _require(least <= value < math.inf, f"{group}.{key}", value, f"at least {least}")


def _require(condition: bool, key: str, value: object, expected: str) -> None:
    if not condition:
        raise ConfigError(f"{key} is {value!r}; it must be {expected}")
