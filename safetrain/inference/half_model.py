"""The module that ``to_half`` returns."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor, nn

from safetrain.inference import files
from safetrain.inference.copies import frozen_copy
from safetrain.inference.guard import Guard
from safetrain.inference.unguarded import fix_dtypes


class HalfModel(nn.Module):
    """A frozen model with fp16 weights, made by ``to_half`` or ``load_half``.

    It takes fp32 or fp16 inputs and returns fp32. It has the original's attributes, methods and
    submodules, and an operator that overflows in any of them is redone in fp32.

    ``error`` is the relative error against fp32 that was measured on the examples.
    """

    def __init__(self, module: nn.Module, fp32_modules: Sequence[str], error: float) -> None:
        super().__init__()
        self._guard = Guard(module, fp32_modules)
        self.error = error
        self.module = module
        self.training = False

    @property
    def fp32_modules(self) -> list[str]:
        """The places that are stored and run in fp32, as ``fp32_modules`` entries."""
        return list(self._guard.fp32_modules)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._guard.call(self.module, self.module, *args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the policy as one safetensors file, for ``load_half``."""
        files.write(path, self.module, files.Header(self.fp32_modules, self.error))

    def unguarded(self) -> nn.Module:
        """A copy of the original's class, for ``torch.export``, ONNX and ``torch.compile``.

        It has these dtypes and never waits for the device, so an overflow is not repaired.
        """
        engine = self._guard.engine
        engine.refresh()
        return fix_dtypes(frozen_copy(engine.tree, engine.plan.places), engine.plan.places)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """``to``, ``half`` and their kin, also a parent's, move the weights and convert none."""

        def move(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(move, recurse)

    def extra_repr(self) -> str:
        return f"fp32_modules={self.fp32_modules}, error={self.error:.2g}"

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # A copy that is still being built has no module, and `__deepcopy__` is not ours.
            if name == "module" or name.startswith("__"):
                raise
        value = getattr(self.module, name)
        if not inspect.ismethod(value):
            return value
        return functools.wraps(value)(functools.partial(self._guard.call_method, value))

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting such as ``generation_config`` goes where the model's code will read it."""
        own = name in vars(self) or name == "module"
        if not own and hasattr(self, "module") and hasattr(self.module, name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)
