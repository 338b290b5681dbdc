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
from torch import Tensor, nn

from safetrain.errors import ConfigError

from .models import Upscaler

State = dict[str, Tensor]

# Where files keep their weights, best first.
_WRAPPERS = ("params_ema", "params", "state_dict", "model")
# Constants that files store and the networks compute.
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
# The convolution before each PixelShuffle, and before the first.
_UPSAMPLER = re.compile(r"(tail\.0|upsample)\.\d+\.(weight|bias)")
_FIRST_UPSAMPLER = re.compile(r"(tail\.0|upsample)\.0\.(weight|bias)")

logger = logging.getLogger("safetrain")


class AnotherNetwork(ConfigError):
    """The file does not fit the model, but may be all that another program needs."""


def load_weights(model: Upscaler, path: Path, any_scale: bool = False) -> None:
    """With ``any_scale``, weights for another scale are adapted, as the start of a fine-tune."""
    stored = _without_prefixes(_state_in(read(path), path))
    state = _with_official_names(_without_constants(stored))
    held = _describe(state)
    adapt = any_scale and held is not None and held["model.scale"] != model.scale
    if adapt:
        state = _with_upsampler_for(model, state)
    shift = stored.get("sub_mean.bias")
    if fault := _first_fault(state, _without_constants(model.state_dict())):
        # With no mean shift, an RCAN's file does not say which pixel range it was trained on.
        ambiguous = held is not None and held["recipe"] == "rcan" and shift is None
        message = f"weights={path} does not fit the model: {fault}{_advice(held, model)}"
        raise ConfigError(message) if ambiguous else AnotherNetwork(message)
    _check_mean_shift(shift, model, path)
    model.load_state_dict(state)
    require_finite(model, path)
    if adapt:
        logger.info("%s is for another scale; its upsampler is adapted to x%d", path, model.scale)


def load_own_weights(model: nn.Module, path: Path) -> None:
    """Loads a network of the user's own, whose keys are as its class names them."""
    state, wanted = _state_in(read(path), path), model.state_dict(keep_vars=True)
    if not state.keys() <= wanted.keys():
        state = _without_prefixes(state)
    # A file may hold a tied weight under one of its names.
    given = {id(wanted[key]): tensor for key, tensor in state.items() if key in wanted}
    state = {key: given[id(own)] for key, own in wanted.items() if id(own) in given} | state
    if fault := _first_fault(state, wanted):
        raise ConfigError(f"weights={path} does not fit {type(model).__name__}: {fault}")
    model.load_state_dict(state)
    require_finite(model, path)


def require_finite(model: nn.Module, path: Path) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise ConfigError(f"weights={path} is damaged: {name} has NaN or infinite values")


def read(path: Path) -> Any:
    """Whatever plain data and tensors the file holds."""
    if not path.is_file():
        raise ConfigError(f"weights={path} is not a file; for a run folder use checkpoint=")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ConfigError(
            f"weights={path} is not a file of tensors alone, and loading anything else could run "
            "code; save the model's state_dict() instead. Recent torch also refuses the format "
            "from before 1.6: save such a file anew with torch 2.13"
        ) from error
    except Exception as error:  # Each format fails in its own ways on a damaged file.
        raise ConfigError(f"weights={path} is damaged or not a weights file; replace it") from error


def _state_in(content: Any, path: Path) -> State:
    if isinstance(content, dict):
        content = next((content[key] for key in _WRAPPERS if key in content), content)
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        where = f"flat or under one of {_WRAPPERS}"
        raise AnotherNetwork(f"weights={path} holds no state dict, {where}")
    return content


def _without_prefixes(state: State) -> State:
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in state.items()}


def _without_constants(state: State) -> State:
    return {key: tensor for key, tensor in state.items() if not _CONSTANTS.search(key)}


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
    if "head.0.weight" in state and "tail.1.weight" in state:
        width = len(state["head.0.weight"])
        stages = (v for k, v in state.items() if _UPSAMPLER.fullmatch(k) and k.endswith("weight"))
        scale = math.prod(math.isqrt(len(stage) // width) for stage in stages)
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
    spare = state.keys() - wanted.keys()
    return f"the model has no {min(spare)}" if spare else None


def _with_upsampler_for(model: Upscaler, state: State) -> State:
    """Keeps what the upsampler has learnt, by resampling its filters to the new sub-pixel grid."""
    fresh = model.state_dict()
    shuffles = (module for module in model.modules() if isinstance(module, nn.PixelShuffle))
    factor = next((shuffle.upscale_factor for shuffle in shuffles), 1)
    adapted = {key: tensor for key, tensor in fresh.items() if _UPSAMPLER.fullmatch(key)}
    for key, tensor in state.items():
        if key in fresh and _FIRST_UPSAMPLER.fullmatch(key):
            adapted[key] = _resampled(tensor, len(fresh[key]) // factor**2, factor)
        elif not _UPSAMPLER.fullmatch(key) or (key in fresh and tensor.shape == fresh[key].shape):
            adapted[key] = tensor
    return adapted


def _resampled(filters: Tensor, channels: int, factor: int) -> Tensor:
    stored_factor = math.isqrt(len(filters) // channels)
    if len(filters) != channels * stored_factor**2:
        return filters  # Another width; the strict check reports it.
    grid = filters.reshape(channels, stored_factor, stored_factor, -1).movedim(-1, 1)
    grid = F.interpolate(grid, (factor, factor), mode="bilinear")
    return grid.movedim(1, -1).reshape(-1, *filters.shape[1:])


def _check_mean_shift(shift: Tensor | None, model: Upscaler, path: Path) -> None:
    """A wrong pixel range would load without complaint and give poor pictures."""
    # Networks trained without a mean shift, such as super-image's, store one that they never use.
    if shift is None or not model.mean.any():
        return
    theirs = (-shift).tolist()
    ours = (model.mean.flatten() * model.pixel_range).tolist()
    if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(theirs, ours, strict=False)):
        raise ConfigError(
            f"weights={path} subtracts {[round(value, 4) for value in theirs]} from its input; "
            "set model.pixel_range and model.mean so that their product is that"
        )
