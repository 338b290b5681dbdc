"""A user's example inputs, and how far two models' outputs on them differ."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from safetrain.errors import ConfigError
from safetrain.runtime import random_streams
from safetrain.runtime.tensors import Args, Kwargs, is_mask, leaves, map_tensors, widen

Outputs = list[list[Tensor]]  # For each example, the tensors that the model returned.
_OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class Examples:
    """Calls that can be repeated: each run has fresh inputs and the same random numbers."""

    def __init__(self, examples: Any, device: torch.device) -> None:
        if isinstance(examples, Tensor | Mapping):
            examples = [examples]
        if not isinstance(examples, Iterable):
            raise ConfigError(f"examples must be a list of inputs, not {type(examples).__name__}")
        self._calls = [_as_call(example) for example in examples]
        if not self._calls:
            raise ConfigError("examples is empty; pass a few typical inputs of the model")
        self._device = device

    def __len__(self) -> int:
        return len(self._calls)

    def reference(self, run: Callable[..., Any]) -> Outputs:
        """The outputs of the fp32 model. If it fails, the examples are at fault."""
        outputs: Outputs = []
        try:
            self._run(run, outputs)
        except _OUT_OF_MEMORY:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ConfigError(
                f"the model fails on example {len(outputs)} in fp32 ({cause}); each example must "
                "be a tensor, a tuple of arguments or a dict of keyword arguments, with no target"
            ) from error
        return outputs

    def error(self, run: Callable[..., Any], reference: Outputs) -> float:
        """The relative error of the worst output. Infinite if the model fails, or gives a NaN."""
        outputs: Outputs = []
        try:
            self._run(run, outputs)
        except _OUT_OF_MEMORY:
            raise
        except Exception:  # The same calls have worked in fp32.
            return math.inf
        return _relative_error(outputs, reference)

    def _run(self, run: Callable[..., Any], outputs: Outputs) -> None:
        with random_streams.set_aside(self._device):
            for call in self._calls:
                args, kwargs = copy.deepcopy(call)  # A model may write to its input or its cache.
                with torch.no_grad():
                    result = run(*args, **kwargs)
                outputs.append([each.detach().to("cpu", copy=True) for each in _tensors(result)])


def _as_call(example: Any) -> tuple[Args, Kwargs]:
    call: tuple[Args, Kwargs] = ((example,), {})
    if isinstance(example, Mapping):
        call = (), dict(example)
    elif type(example) in (tuple, list):  # A named tuple, such as a PackedSequence, is one value.
        call = tuple(example), {}
    return map_tensors(lambda tensor: widen(tensor.detach()), call)


def _tensors(result: Any) -> Iterator[Tensor]:
    """With a distribution's parameters, and a Python number as a tensor."""
    for value in leaves(result):
        if isinstance(value, Tensor):
            yield from value.unbind() if value.is_nested else [value.to_dense()]
        elif isinstance(value, Distribution):
            yield from _tensors(vars(value))
        elif isinstance(value, float):
            yield torch.tensor(value)


def _relative_error(outputs: Outputs, reference: Outputs) -> float:
    """Each output is pooled over the examples, since one value may be near zero by chance."""
    pairs: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for found, expected in zip(outputs, reference, strict=True):
        if [each.shape for each in found] != [each.shape for each in expected]:
            return math.inf
        for position, pair in enumerate(zip(found, expected, strict=True)):
            pairs[position].append(pair)
    continuous = [each for each in pairs.values() if _is_continuous(each[0][1])]
    if continuous:  # Labels beside scores are left out: a near tie flips by chance.
        return max(map(_relative_distance, continuous))
    return max(map(_share_changed, pairs.values()), default=0.0)


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _relative_distance(pairs: list[tuple[Tensor, Tensor]]) -> float:
    distances, sizes = [], []
    for found, expected in pairs:
        dtype = torch.promote_types(expected.dtype, torch.float64)
        compared = expected.isfinite() & ~is_mask(expected.real)
        distances.append(float((found[compared].to(dtype) - expected[compared]).norm()))
        sizes.append(float(expected[compared].to(dtype).norm()))
    distance, size = math.hypot(*distances), math.hypot(*sizes)
    if not math.isfinite(distance):
        return math.inf
    return distance / size if size else distance


def _share_changed(pairs: list[tuple[Tensor, Tensor]]) -> float:
    changed = sum(int((found != expected).sum()) for found, expected in pairs)
    return changed / max(1, sum(expected.numel() for _, expected in pairs))
