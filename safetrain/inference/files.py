"""The file of a ``HalfModel``: safetensors, with the policy in its metadata."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from safetrain import atomic, state_dicts
from safetrain.errors import ConfigError

FORMAT_VERSION = 1
_KEY = "safetrain.half"


@dataclass(frozen=True)
class Header:
    fp32_modules: list[str]
    error: float


def write(path: str | os.PathLike[str], model: nn.Module, header: Header) -> None:
    """Write the file whole or not at all."""
    policy = {"dtype": "fp16", "fp32_modules": header.fp32_modules}
    record = {"format_version": FORMAT_VERSION, "policy": policy, "error": header.error}
    tensors = state_dicts.pack(_distinct_entries(model))
    write_bytes(path, safetensors.torch.save(tensors, {"format": "pt", _KEY: json.dumps(record)}))


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"cannot write {path} ({error.strerror}); choose another path") from error


def read(path: str | os.PathLike[str]) -> tuple[Header, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = _header(path, (file.metadata() or {}).get(_KEY))
            names = file.keys()
            return header, state_dicts.unpack({name: file.get_tensor(name) for name in names}, path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(
            f"cannot read {path} ({error}); pass a file that HalfModel.save() wrote"
        ) from error


def fill(model: nn.Module, state: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Load a file's entries strictly."""
    expected = _distinct_entries(model)
    state = state_dicts.completed(state, expected, path)
    fitting = {n: value for n, value in state.items() if _shape(state, n) == _shape(expected, n)}
    # The model says what it misses: one that has gained an entry may still take its older files.
    missing = model.load_state_dict(fitting, strict=False).missing_keys
    # The other names of a tied weight are absent from both.
    for name in (*missing, *state):
        ours, theirs = _shape(expected, name), _shape(state, name)
        if ours != theirs:
            raise ConfigError(
                f"{name} is {theirs} in {path}, but {ours} in the model; "
                "pass a model of the architecture that was saved"
            )


def _header(path: str | os.PathLike[str], text: str | None) -> Header:
    try:
        record = json.loads(text or "")
        version = record["format_version"]
        if version == FORMAT_VERSION:
            return Header(list(map(str, record["policy"]["fp32_modules"])), float(record["error"]))
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{path} has no fp16 policy, so HalfModel.save() did not write it; "
            "load plain weights into the model, and call to_half"
        ) from error
    raise ConfigError(
        f"{path} has format version {version}, and this safetrain reads version "
        f"{FORMAT_VERSION}; upgrade safetrain"
    )


def _distinct_entries(model: nn.Module) -> dict[str, Any]:
    """The state dict, with a tied tensor under its first name only."""
    first: dict[int | str, tuple[str, Any]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        first.setdefault(id(value) if _has_shape(name, value) else name, (name, value))
    return dict(first.values())


def _has_shape(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not state_dicts.is_extra_state(name)


def _shape(state: dict[str, Any], name: str) -> str:
    if name not in state:
        return "absent"
    return f"of shape {tuple(state[name].shape)}" if _has_shape(name, state[name]) else "present"
