"""The file of a ``HalfModel``: safetensors, with the policy in its metadata."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn

from safetrain import atomic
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
    # Copies, because safetensors refuses tensors that share memory, as an RNN's weights do.
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in _distinct_tensors(model).items()
    }
    write_bytes(path, safetensors.torch.save(tensors, {"format": "pt", _KEY: json.dumps(record)}))


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"cannot write {path} ({error.strerror}); choose another path") from error


def read(path: str | os.PathLike[str]) -> tuple[Header, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = _header(path, (file.metadata() or {}).get(_KEY))
            names = file.keys()
            return header, {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(
            f"cannot read {path} ({error}); pass a file that HalfModel.save() wrote"
        ) from error


def fill(model: nn.Module, tensors: dict[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Load a file's tensors strictly."""
    expected = _distinct_tensors(model)
    fitting = {n: t for n, t in tensors.items() if _shape(t) == _shape(expected.get(n))}
    # The model says what it misses: one that has gained an entry may still take its older files.
    missing = model.load_state_dict(fitting, strict=False).missing_keys
    # The other names of a tied weight are absent from both.
    for name in (*missing, *tensors):
        ours, theirs = (_shape(each.get(name)) for each in (expected, tensors))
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


def _distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict's tensors, a tied one under its first name only."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            first.setdefault(id(value), (name, value))
    return dict(first.values())


def _shape(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"of shape {tuple(tensor.shape)}"
