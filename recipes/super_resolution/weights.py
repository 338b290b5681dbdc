"""Loads weights in the official and BasicSR layouts, strictly and without running their code."""

import logging
import math
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.errors import ConfigError

from .models import Upscaler

State = dict[str, Tensor]

# Where files keep their weights, best first.
_WRAPPERS = ("params_ema", "params", "state_dict", "model")
# Constants that the official models store and ours compute.
_CONSTANTS = re.compile(r"^(sub|add)_mean\.|\.(relative_position_index|attn_mask)$")
# BasicSR's names for EDSR and RCAN, and the official ones, which are ours. Its SwinIR has ours.
_BASICSR_NAMES = {
    r"^conv_first\.": "head.0.",
    r"^upsample\.": "tail.0.",
    r"^conv_last\.": "tail.1.",
    r"^conv_after_body\.": "body.{outer}.",
    r"\.conv1\.": ".body.0.",
    r"\.conv2\.": ".body.2.",
    r"\.conv\.": ".body.{inner}.",
    r"\.(residual_group|rcab)\.": ".body.",
    r"\.attention\.1\.": ".conv_du.0.",
    r"\.attention\.3\.": ".conv_du.2.",
}
# The convolutions before the first PixelShuffle, and before x4's second.
_FIRST_UPSAMPLER = re.compile(r"(tail\.0|upsample)\.0\.(weight|bias)")
_SECOND_UPSAMPLER = "tail.0.2."

logger = logging.getLogger("safetrain")


def load_weights(model: Upscaler, path: Path, any_scale: bool = False) -> None:
    """With ``any_scale``, weights for another scale are adapted, as the start of a fine-tune."""
    stored = _read(path)
    state = _with_official_names({k: v for k, v in stored.items() if not _CONSTANTS.search(k)})
    held = _describe(state)
    adapt = any_scale and held is not None and held["model.scale"] != model.scale
    if adapt:
        state = _with_upsampler_for(model, state)
    if fault := _first_fault(state, model.state_dict()):
        raise ConfigError(f"weights={path} does not fit the model: {fault}{_advice(held, model)}")
    _check_mean_shift(stored, model, path)
    model.load_state_dict(state)
    if adapt:
        logger.info("%s is for another scale; its upsampler is adapted to x%d", path, model.scale)


def _read(path: Path) -> State:
    if not path.is_file():
        raise ConfigError(f"weights={path} is not a file; for a run folder use checkpoint=")
    content: Any
    try:
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ConfigError(
            f"weights={path} is not a file of tensors alone, and loading anything else could run "
            "code; save the model's state_dict() instead. Recent torch also refuses the format "
            "from before 1.6: save such a file anew with torch 2.13"
        ) from error
    except Exception as error:  # Each format fails in its own ways on a damaged file.
        raise ConfigError(f"weights={path} is damaged or not a weights file; replace it") from error
    if isinstance(content, dict):
        content = next((content[key] for key in _WRAPPERS if key in content), content)
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise ConfigError(f"weights={path} holds no state dict, flat or under one of {_WRAPPERS}")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in content.items()}


def _with_official_names(state: State) -> State:
    if "conv_first.weight" not in state or not _count(state, r"body\.(\d+)\."):
        return state
    last = {
        "outer": _count(state, r"body\.(\d+)\."),
        "inner": _count(state, r"body\.0\.residual_group\.(\d+)\."),
    }

    def renamed(key: str) -> str:
        for pattern, name in _BASICSR_NAMES.items():
            key = re.sub(pattern, name.format(**last), key)
        return key

    return {renamed(key): tensor for key, tensor in state.items()}


def _count(state: State, pattern: str) -> int:
    """How many different numbers ``pattern`` captures at the start of the keys."""
    return len({match[1] for key in state if (match := re.match(pattern, key))})


def _describe(state: State) -> dict[str, str | int] | None:
    """The overrides that build a network of this shape, if it is one of ours."""
    if "tail.0.0.weight" in state:
        outputs, width = state["tail.0.0.weight"].shape[:2]
        scale = math.isqrt(outputs // width) * _count(state, r"tail\.0\.(\d+)\.")
        outer = _count(state, r"body\.(\d+)\.body\.")
        inner = _count(state, r"body\.0\.body\.(\d+)\.body\.")
        recipe, groups, blocks = ("rcan", outer, inner) if inner else ("edsr", 0, outer)
    elif "patch_embed.norm.weight" in state and "conv_last.weight" not in state:
        outputs, width = state.get("upsample.0.weight", torch.empty(0, 0)).shape[:2]
        recipe, scale = "swinir", math.isqrt(outputs // 3)
        groups = _count(state, r"layers\.(\d+)\.")
        blocks = _count(state, r"layers\.0\.residual_group\.blocks\.(\d+)\.")
    else:
        return None
    shape = {"scale": scale, "width": width, "groups": groups, "blocks": blocks}
    return {"recipe": recipe} | {f"model.{key}": value for key, value in shape.items() if value}


def _advice(held: dict[str, str | int] | None, model: Upscaler) -> str:
    if held is None:
        return "; it is not an EDSR, RCAN or lightweight SwinIR in the official or BasicSR layout"
    if held == _describe(model.state_dict()):
        return ""
    overrides = " ".join(f"{key}={value}" for key, value in held.items())
    return (
        f"; the file is shaped like {overrides}. For published weights name their model, which "
        "also sets what files do not store: model=edsr_baseline, edsr, rcan or swinir_light"
    )


def _first_fault(state: State, wanted: State) -> str | None:
    for key, tensor in wanted.items():
        if key not in state:
            return f"it lacks {key}"
        if state[key].shape != tensor.shape:
            return f"{key} is {list(state[key].shape)}, not {list(tensor.shape)}"
        if not state[key].isfinite().all():
            return f"{key} has NaN or infinite values"
    spare = state.keys() - wanted.keys()
    return f"the model has no {min(spare)}" if spare else None


def _with_upsampler_for(model: Upscaler, state: State) -> State:
    """Keeps what the upsampler has learnt, by resampling its filters to the new sub-pixel grid."""
    fresh = model.state_dict()
    factor = next(m.upscale_factor for m in model.modules() if isinstance(m, torch.nn.PixelShuffle))
    adapted = {key: tensor for key, tensor in fresh.items() if key.startswith(_SECOND_UPSAMPLER)}
    for key, tensor in state.items():
        if key in fresh and _FIRST_UPSAMPLER.fullmatch(key):
            adapted[key] = _resampled(tensor, len(fresh[key]) // factor**2, factor)
        elif not key.startswith(_SECOND_UPSAMPLER):
            adapted[key] = tensor
    return adapted


def _resampled(filters: Tensor, channels: int, factor: int) -> Tensor:
    stored_factor = math.isqrt(len(filters) // channels)
    if len(filters) != channels * stored_factor**2:
        return filters  # Another width; the strict check reports it.
    grid = filters.reshape(channels, stored_factor, stored_factor, -1).movedim(-1, 1)
    grid = F.interpolate(grid, (factor, factor), mode="bilinear")
    return grid.movedim(1, -1).reshape(-1, *filters.shape[1:])


def _check_mean_shift(stored: State, model: Upscaler, path: Path) -> None:
    """A wrong pixel range would load without complaint and give poor pictures."""
    # Networks trained without a mean shift, such as super-image's, store one that they never use.
    if "sub_mean.bias" not in stored or not model.mean.any():
        return
    theirs = (-stored["sub_mean.bias"]).tolist()
    ours = (model.mean.flatten() * model.pixel_range).tolist()
    if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(theirs, ours, strict=False)):
        raise ConfigError(
            f"weights={path} subtracts {[round(value, 4) for value in theirs]} from its input; "
            "set model.pixel_range and model.mean so that their product is that"
        )
