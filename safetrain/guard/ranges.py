"""Records how large each module's output gets, which tells how close it is to outgrowing fp16."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compat import modes
from safetrain.runtime.tensors import floats_in, is_mask, to_host


class Ranges:
    """The largest finite magnitude that each module has returned. It stays on the device."""

    def __init__(self) -> None:
        self._peaks: dict[str, Tensor] = {}

    def observe(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        with modes.without_torch_function():
            for tensor in floats_in(output):
                values = tensor.detach().nan_to_num(0, 0, 0)
                peak = values.masked_fill_(is_mask(values), 0).abs_().amax().float()
                self._peaks[name] = torch.maximum(self._peaks.get(name, peak), peak)

    def largest(self) -> dict[str, float]:
        return dict(zip(self._peaks, to_host(list(self._peaks.values())), strict=True))


@contextlib.contextmanager
def record_ranges(modules: Mapping[str, nn.Module]) -> Iterator[Ranges]:
    ranges = Ranges()
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                hook = functools.partial(ranges.observe, name)
                stack.enter_context(module.register_forward_hook(hook))
        yield ranges
