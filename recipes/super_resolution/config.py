"""The recipe's own config keys."""

import inspect
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import safetrain
from safetrain.errors import ConfigError

from .models import EDSR, RCAN, SwinIR, Upscaler

_ARCHITECTURES: dict[str, type[Upscaler]] = {"edsr": EDSR, "rcan": RCAN, "swinir": SwinIR}


@dataclass
class ModelConfig:
    """A network's constructor arguments. Those left at None take the published value."""

    architecture: Literal["edsr", "rcan", "swinir"] = "edsr"
    scale: int = 2
    width: int | None = None
    blocks: int | None = None
    groups: int | None = None
    res_scale: float | None = None
    reduction: int | None = None
    heads: int | None = None
    window: int | None = None
    mlp_ratio: int | None = None
    pixel_range: float | None = None
    mean: tuple[float, float, float] | None = None

    def __post_init__(self) -> None:
        accepted = inspect.signature(_ARCHITECTURES[self.architecture]).parameters
        for key, value in self._arguments().items():
            if key not in accepted:
                keys = ", ".join(accepted)
                raise ConfigError(f"model.{key} does not apply to {self.architecture}; use {keys}")
            if isinstance(value, int | float) and not value > 0:
                raise ConfigError(f"model.{key} is {value}; it must be above 0")
        if self.scale not in (2, 3, 4):
            raise ConfigError(f"model.scale is {self.scale}; it must be 2, 3 or 4")
        values = {key: argument.default for key, argument in accepted.items()} | self._arguments()
        _require_at_least("model.width", values["width"], max(3, values.get("reduction", 0)))
        if values["width"] % values.get("heads", 1):
            raise ConfigError(f"model.heads is {values['heads']}; it must divide model.width")

    def build(self) -> Upscaler:
        return _ARCHITECTURES[self.architecture](**self._arguments())

    def _arguments(self) -> dict:
        fields = asdict(self).items()
        return {key: value for key, value in fields if value is not None and key != "architecture"}


@dataclass
class DataConfig:
    train: Path | None = None
    eval: Path | None = None
    patch: int = 48
    candidates: int = 1
    shuffle_channels: bool = False
    cache_mb: int = 512
    reuse: int = 256

    def __post_init__(self) -> None:
        for key in ("patch", "candidates", "cache_mb", "reuse"):
            _require_at_least(f"data.{key}", getattr(self, key), 1)


@dataclass
class TileConfig:
    size: int = 256
    margin: int = 32

    def __post_init__(self) -> None:
        _require_at_least("tile.size", self.size, 0)
        _require_at_least("tile.margin", self.margin, 0)


@dataclass
class SuperResolutionConfig(safetrain.Config):
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tile: TileConfig = field(default_factory=TileConfig)


def _require_at_least(key: str, value: int, least: int) -> None:
    if value < least:
        raise ConfigError(f"{key} is {value}; it must be at least {least}")
