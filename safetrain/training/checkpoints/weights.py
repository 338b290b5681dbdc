"""Files that hold a model's weights alone: ``model.safetensors``, and ``weights=FILE``."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from safetrain.errors import ConfigError
from safetrain.runtime.ranks import Ranks
from safetrain.training import run_folder
from safetrain.training.checkpoints import shards


def is_storable(value: Any) -> bool:
    """Whether safetensors can hold a state dict's entry. A checkpoint keeps the others too."""
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return dense and not value.is_quantized and value.dtype != torch.complex128


def save(model: nn.Module, path: Path, ranks: Ranks) -> None:
    """Write the model's tensors, gathered from FSDP's shards. Every rank must call this."""
    tensors = {}
    for name, value in model.state_dict().items():
        if is_storable(value):
            value = shards.whole(value)
            if ranks.is_main:
                tensors[name] = value.cpu()

    def replace() -> None:
        with run_folder.replacing(path) as partial:
            write(tensors, partial)

    ranks.on_main(replace)


def write(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """Write a safetensors file. A full disk raises ``OSError``, as for any other file."""
    # Copied, because safetensors refuses tied or strided weights.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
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
            return safetensors.torch.load_file(path)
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
    state = {name: value for name, value in own.items() if not is_storable(value)} | dict(state)
    faults = [f"it lacks {name}" for name in own if name not in state]
    faults += [f"the model has no {name}" for name in state if name not in own]
    for name, tensor in own.items():
        if name in state and isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor):
            saved, built = (tuple(getattr(item, "shape", ())) for item in (state[name], tensor))
            if saved != built:
                faults.append(f"{name} has the shape {saved} there and {built} in the model")
    if faults:
        more = f" (and {len(faults) - 1} more differences)" if len(faults) > 1 else ""
        raise ConfigError(f"{source} does not fit the model: {faults[0]}{more}")
    model.load_state_dict({name: shards.like(value, own[name]) for name, value in state.items()})
