"""Frozen copies of a model. All work is done on these, so that the original stays untouched."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from safetrain.compact.tensors import ORDINARY
from safetrain.errors import ConfigError
from safetrain.inference import stand_ins
from safetrain.precision.tree import ROOT, ModelTree
from safetrain.runtime.tensors import CASTABLE, Args, Function, Kwargs


def detached_copy(value: Any, copied: dict[int, Any] | None = None) -> Any:
    """``copy.deepcopy``, also of what a forward pass has left behind with its autograd graph."""
    with _Detaching():
        return copy.deepcopy(value, copied)


class _Detaching(TorchFunctionMode):
    """Sees each tensor that is copied, in whatever container, object or hook it is kept."""

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not (args[0].is_leaf and _has_storage(args[0])):
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _has_storage(tensor: Tensor) -> bool:
    """torch cannot deep-copy a compressed sparse tensor, which has none."""
    return tensor.layout in (torch.strided, torch.sparse_coo)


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
        if type(parameter) in ORDINARY and parameter.dtype in CASTABLE:
            dtype = torch.float32 if key in wide else torch.float16
            copied[key] = nn.Parameter(parameter.detach().to(dtype, copy=True))
    try:
        model = detached_copy(tree.modules[ROOT], copied)
    except (TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ConfigError(
            f"the model cannot be copied ({error}); remove that attribute or define __deepcopy__"
        ) from error
    stand_ins.remove_from(model)
    ModelTree(model).widen_buffers()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN wants a layer's weights in one block.
            module.flatten_parameters()
    return model.requires_grad_(False).eval()
