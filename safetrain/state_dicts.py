"""A whole state dict in a safetensors file, which itself holds only dense tensors.

Whatever else there is, such as a sparse buffer or what ``get_extra_state()`` returned, is kept as
the bytes of one more tensor.
"""

import io
import logging
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from safetrain import plain_state
from safetrain.compact.tensors import with_all_bits
from safetrain.errors import ConfigError

logger = logging.getLogger("safetrain")

_OTHER_ENTRIES = "safetrain.other_entries"


def is_dense(value: Any) -> bool:
    """Whether safetensors can hold an entry as it is."""
    strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return strided and not value.is_quantized and value.dtype != torch.complex128


def is_extra_state(name: str) -> bool:
    """Whether an entry is a module's ``get_extra_state()``, which may have any type and shape."""
    return name.rpartition(".")[2] == "_extra_state"


def pack(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors to write for ``state``."""
    # Copies, because safetensors refuses tied or strided weights.
    tensors = {
        name: with_all_bits(value.detach().to("cpu", copy=True)).contiguous()
        for name, value in state.items()
        if is_dense(value)
    }
    if others := {
        name: plain_state.encode(state[name], name) for name in state if name not in tensors
    }:
        content = io.BytesIO()
        torch.save(others, content)
        tensors[_OTHER_ENTRIES] = torch.frombuffer(content.getbuffer(), dtype=torch.uint8)
    return tensors


def unpack(tensors: Mapping[str, torch.Tensor], source: object) -> dict[str, Any]:
    """The state dict that ``pack`` was given."""
    state = dict(tensors)
    if (content := state.pop(_OTHER_ENTRIES, None)) is None:
        return state
    try:
        return state | plain_state.load(io.BytesIO(content.numpy().tobytes()))
    except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError):
        raise ConfigError(f"{source} is damaged, or holds more than data; save it again") from None


def completed(state: Mapping[str, Any], own: Mapping[str, Any], source: object) -> dict[str, Any]:
    """``state`` with the entries of ``own`` that a plain safetensors file could not have held."""
    absent = {name: own[name] for name in own if name not in state and not is_dense(own[name])}
    if absent:
        logger.warning(f"{source} has no {', '.join(absent)}, so the model keeps its own")
    return {**absent, **state}
