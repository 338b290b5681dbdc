"""The model that a user hands to ``diagnose``, ``to_half`` or ``load_half``."""

import torch
from torch import nn

from safetrain.errors import ConfigError
from safetrain.inference.half_model import HalfModel
from safetrain.precision.tree import ROOT, ModelTree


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
