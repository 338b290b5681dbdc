"""Files that hold a model's weights alone: ``model.safetensors``, and ``weights=FILE``."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from safetrain import state_dicts
from safetrain.errors import ConfigError
from safetrain.runtime.ranks import Ranks
from safetrain.training import run_folder
from safetrain.training.checkpoints import shards


def save(model: nn.Module, path: Path, ranks: Ranks) -> None:
    """Write the model's state, gathered from FSDP's shards. Every rank must call this."""
    state = {}
    for name, value in model.state_dict().items():
        if state_dicts.is_dense(value):
            value = shards.whole(value).cpu()
        if ranks.is_main:
            state[name] = value

    def replace() -> None:
        with run_folder.replacing(path) as partial:
            write(state, partial)

    ranks.on_main(replace)


def write(state: Mapping[str, Any], path: Path) -> None:
    """Write a safetensors file. A full disk raises ``OSError``, as for any other file."""
    copies = state_dicts.pack(state)
    metadata = {"format": "pt", "format_version": str(run_folder.FORMAT_VERSION)}
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors would make the file private to its owner.
    try:
        safetensors.torch.save_file(copies, path, metadata)
        path.chmod(usual_mode)
    except safetensors.SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise


def read(path: Path) -> Mapping[str, Any]:
    """The state dict in a safetensors or ``torch.save`` file, without unpickling code."""
    try:
        if path.suffix.lower() == ".safetensors":
            return state_dicts.unpack(safetensors.torch.load_file(path), path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # Each format fails in its own ways on a damaged file.
        state = None
    if not isinstance(state, Mapping):
        expected = "a .safetensors file, or torch.save(model.state_dict())"
        raise ConfigError(f"{path} is damaged, or holds more than weights; it must be {expected}")
    return state


def load(model: nn.Module, state: Mapping[str, Any], source: Path) -> None:
    """Load strictly, and say in one line what does not fit."""
    own = model.state_dict()
    state = state_dicts.completed(state, own, source)
    faults = {name: f"the model has no {name}" for name in state if name not in own}
    for name, tensor in own.items():
        shaped = isinstance(tensor, torch.Tensor) and not state_dicts.is_extra_state(name)
        if name in state and shaped and not nn.parameter.is_lazy(tensor):
            saved, built = (tuple(getattr(item, "shape", ())) for item in (state[name], tensor))
            if saved != built:
                faults[name] = f"{name} has the shape {saved} there and {built} in the model"
    fitting = {name: shards.like(state[name], own[name]) for name in state if name not in faults}
    # The model says what it misses: one that has gained an entry may still take its older files.
    missing = model.load_state_dict(fitting, strict=False).missing_keys
    found = [*(f"it lacks {name}" for name in missing if name not in state), *faults.values()]
    if found:
        more = f" (and {len(found) - 1} more differences)" if len(found) > 1 else ""
        raise ConfigError(f"{source} does not fit the model: {found[0]}{more}")
