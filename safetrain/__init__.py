"""Safe mixed-precision training for PyTorch."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetrain import optim
from safetrain.errors import SafetrainError
from safetrain.mixed_precision import MixedPrecision
from safetrain.precision.policy import Policy
from safetrain.scaling.scaler import GradScaler
from safetrain.wrapping.models import guard_of, unwrap, wrap

# A checkout keeps configs/ and recipes/ beside this package; a wheel installs them inside it.
_PACKAGE = Path(__file__).resolve().parent
if not (_PACKAGE / "configs").is_dir():
    __path__.append(str(_PACKAGE.parent))

# A pickled GradScaler names its classes by the modules that they were in when it was written.
for _name in ("scaler", "loss_scale"):
    sys.modules[f"{__name__}.precision.{_name}"] = sys.modules[f"{__name__}.scaling.{_name}"]

# Names that need Hydra or other heavy packages load on first use.
_LAZY = {
    "Config": "safetrain.training.config.schema",
    "Diagnosis": "safetrain.inference.diagnosis",
    "HalfModel": "safetrain.inference.half_model",
    "Logger": "safetrain.training.loggers",
    "ResultFile": "safetrain.training.task_files",
    "Trainer": "safetrain.training.trainer",
    "diagnose": "safetrain.inference.measurement",
    "load_config": "safetrain.training.config.loading",
    "load_half": "safetrain.inference.conversion",
    "to_half": "safetrain.inference.conversion",
}

if TYPE_CHECKING:
    from safetrain.inference.conversion import load_half, to_half
    from safetrain.inference.diagnosis import Diagnosis
    from safetrain.inference.half_model import HalfModel
    from safetrain.inference.measurement import diagnose
    from safetrain.training.config.loading import load_config
    from safetrain.training.config.schema import Config
    from safetrain.training.loggers import Logger
    from safetrain.training.task_files import ResultFile
    from safetrain.training.trainer import Trainer

__all__ = [
    "Config",
    "Diagnosis",
    "GradScaler",
    "HalfModel",
    "Logger",
    "MixedPrecision",
    "Policy",
    "ResultFile",
    "SafetrainError",
    "Trainer",
    "diagnose",
    "guard_of",
    "load_config",
    "load_half",
    "optim",
    "to_half",
    "unwrap",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'safetrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
