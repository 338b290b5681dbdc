"""Frozen copies of a model. All work is done on these, so that the original stays untouched."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.errors import ConfigError
from safetrain.inference.guard import Guard
from safetrain.inference.half_model import HalfModel
from safetrain.precision.tree import ROOT, ModelTree
from safetrain.runtime.tensors import CASTABLE


def tree_of(model: nn.Module) -> ModelTree:
    """The model's modules, without the wrappers of DDP, ``torch.compile`` and ``to_half``."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be an nn.Module, but is of type {type(model).__name__}")
    tree = ModelTree(model.module if isinstance(model, HalfModel | nn.DataParallel) else model)
    if isinstance(tree.modules[ROOT], torch.jit.ScriptModule):
        raise ConfigError("TorchScript hides a model's operators; pass the nn.Module it came from")
    for name, parameter in tree.named_parameters().items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigError(f"parameter {name} has no values yet; load the model's weights first")
    return tree


@torch.no_grad()
def frozen_copy(tree: ModelTree, fp32_places: Collection[str]) -> nn.Module:
    """A copy in eval mode, with fp32 buffers, and fp16 parameters except in ``fp32_places``.

    A tied parameter stays tied, and stays in fp32 if any of its owners does.
    """
    owners = (module for name, module in tree.modules.items() if name in fp32_places)
    wide = {id(each) for module in owners for each in module.parameters(recurse=False)}
    # Given to deepcopy as already copied, so that no second fp32 model is ever in memory.
    copied: dict[int, Any] = {}
    for key, parameter in tree.parameters.items():
        if type(parameter) is nn.Parameter and parameter.dtype in CASTABLE:
            dtype = torch.float32 if key in wide else torch.float16
            copied[key] = nn.Parameter(parameter.detach().to(dtype, copy=True))
    for module in tree.modules.values():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # As weight_norm leaves behind.
                copied[id(value)] = value.detach().clone()
    try:
        model = copy.deepcopy(tree.modules[ROOT], copied)
    except (TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ConfigError(
            f"the model cannot be copied ({error}); remove that attribute or define __deepcopy__"
        ) from error
    Guard.remove_from(model)
    ModelTree(model).widen_buffers()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN wants a layer's weights in one block.
            module.flatten_parameters()
    return model.requires_grad_(False).eval()
