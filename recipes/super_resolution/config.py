"""The recipe's own config keys."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from torch import nn

import safetrain
from safetrain.errors import ConfigError

from . import own_network
from .models import EDSR, RCAN, SwinIR, Upscaler

_ARCHITECTURES: dict[str, type[Upscaler]] = {"edsr": EDSR, "rcan": RCAN, "swinir": SwinIR}
_NOT_ARGUMENTS = ("architecture", "_target_", "kwargs", "folder")


@dataclass
class ModelConfig:
    """A network's constructor arguments. Those left at None take the published value.

    ``_target_`` names a class of the user's own instead, which is given ``scale`` and ``kwargs``.
    """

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
    _target_: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None

    def spell_out(self, changes: Mapping[str, Any]) -> Mapping[str, Any]:
        """``changes`` to these settings, with the keys of a ``_target_``'s own under ``kwargs``."""
        given = changes.get("kwargs") or {}
        if not (changes.get("_target_") and isinstance(given, Mapping)):
            return changes
        # Where a built-in network is named too, `width` and the like have come from its file.
        built_in = [each.name for each in fields(self)] if "architecture" in changes else []
        ours = {"scale", *_NOT_ARGUMENTS, *built_in}
        own = {key: value for key, value in changes.items() if key not in ours}
        return {key: changes[key] for key in changes if key in ours} | {"kwargs": {**given, **own}}

    def __post_init__(self) -> None:
        if self._target_ is None:
            self._check_built_in()
            return
        _require_at_least("model.scale", self.scale, 1)
        if "scale" in self.kwargs:
            raise ConfigError("the recipe must know the scale too; set model.scale instead")
        self.folder = self.folder or Path.cwd()  # So that the run opens from any other folder.

    def _check_built_in(self) -> None:
        if self.kwargs:
            raise ConfigError("model.kwargs is for a class of your own; name it in model._target_")
        accepted = inspect.signature(_ARCHITECTURES[self.architecture]).parameters
        for key, value in self._arguments().items():
            if key not in accepted:
                keys = ", ".join(accepted)
                raise ConfigError(f"model.{key} does not apply to {self.architecture}; use {keys}")
            if isinstance(value, int | float) and not value > 0:
                raise ConfigError(f"model.{key} is {value}; it must be above 0")
        if self.scale not in (1, 2, 3, 4, 8):
            raise ConfigError(f"model.scale is {self.scale}; it must be 1, 2, 3, 4 or 8")
        values = {key: argument.default for key, argument in accepted.items()} | self._arguments()
        _require_at_least("model.width", values["width"], max(3, values.get("reduction", 0)))
        if values["width"] % values.get("heads", 1):
            raise ConfigError(f"model.heads is {values['heads']}; it must divide model.width")

    def build(self) -> nn.Module:
        if self._target_ is None:
            return _ARCHITECTURES[self.architecture](**self._arguments())
        cls = own_network.find_class(self._target_, self.folder)
        arguments = {"scale": self.scale, **copy.deepcopy(self.kwargs)}
        own_network.check_arguments(cls, arguments)
        return cls(**arguments)

    def withheld(self) -> list[str]:
        """The keys that are set, and that ``_target_`` is not given."""
        return [key for key in self._arguments() if key != "scale" and key not in self.kwargs]

    def _arguments(self) -> dict:
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return {key: value for key, value in given.items() if key not in _NOT_ARGUMENTS}


@dataclass
class DataConfig:
    train: Path | None = None
    eval: Path | list[Path] | None = None
    patch: int = 48
    candidates: int = 1
    shuffle_channels: bool = False
    cache_mb: int = 512
    reuse: int = 256

    def __post_init__(self) -> None:
        for key in ("patch", "candidates", "cache_mb", "reuse"):
            _require_at_least(f"data.{key}", getattr(self, key), 1)
        if self.eval == []:
            raise ConfigError("data.eval is an empty list; name a folder, or several")


@dataclass
class TileConfig:
    size: int = 256
    margin: int = 32
    alignment: int = 1

    def __post_init__(self) -> None:
        _require_at_least("tile.size", self.size, 0)
        _require_at_least("tile.margin", self.margin, 0)
        _require_at_least("tile.alignment", self.alignment, 1)


@dataclass
class SuperResolutionConfig(safetrain.Config):
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tile: TileConfig = field(default_factory=TileConfig)
    self_ensemble: bool = False


def _require_at_least(key: str, value: int, least: int) -> None:
    if value < least:
        raise ConfigError(f"{key} is {value}; it must be at least {least}")
