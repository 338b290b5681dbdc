"""Named scalars: checking them, reading them from the device in bulk, and averaging them."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from safetrain.errors import ConfigError
from safetrain.runtime.ranks import Ranks

# Values by name, and how many samples they are the means of.
Weighted = tuple[Mapping[str, Any], float]


def scalars(metrics: Any, source: str) -> dict[str, Any]:
    """What a hook returned as numbers and detached 0-d tensors, which are not read yet."""
    if isinstance(metrics, torch.Tensor):
        metrics = {"loss": metrics}
    if not isinstance(metrics, Mapping | None):
        raise ConfigError(f"{source} gave {type(metrics).__name__}; it must give a dict of numbers")
    return {str(name): _scalar(value, name, source) for name, value in (metrics or {}).items()}


def _scalar(value: Any, name: str, source: str) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().reshape(()).to(torch.float32, copy=True)
    if isinstance(value, int | float):
        return value
    if isinstance(value, np.ndarray | np.number | np.bool_) and value.size == 1:
        return value.item()
    found = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is {value!r}"
    raise ConfigError(f"the metric {name} from {source} {found}; it must be a single number")


def loss_metrics(result: Any) -> dict[str, Any]:
    """The metrics in ``compute_loss``'s result, which is a loss or ``(loss, metrics)``."""
    loss, metrics = result if isinstance(result, tuple | list) else (result, None)
    own = scalars(metrics, "compute_loss")
    return scalars({"optimized_loss" if "loss" in own else "loss": loss}, "compute_loss") | own


def beside(values: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A Trainer's ``values`` and the run's ``fields``. One with a field's name gets ``own_``."""

    def free(name: str) -> str:
        return free(f"own_{name}") if name in fields or name in values else name

    return {free(name) if name in fields else name: values[name] for name in values} | dict(fields)


def read(rows: Iterable[dict[str, Any]]) -> None:
    """Replace the rows' tensors by floats, with one host read for each device."""
    places = collections.defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, torch.Tensor):
                places[value.device].append((row, name))
    for same_device in places.values():
        values = torch.stack([row[name] for row, name in same_device]).tolist()
        for (row, name), value in zip(same_device, values, strict=True):
            row[name] = value


def mean(parts: Iterable[Weighted]) -> dict[str, Any]:
    """Each name's weighted mean over the parts that have it."""
    columns = collections.defaultdict(list)
    for values, weight in parts:
        for name, value in values.items():
            columns[name].append((value, weight))
    return {name: _mean(column) for name, column in columns.items()}


def _mean(column: list[tuple[float, float]]) -> float:
    values, weights = zip(*column, strict=True)
    if len(set(values)) == 1:  # So that a count stays a whole number, and a rate stays exact.
        return values[0]
    products = [value * weight for value, weight in column]
    # fsum's result does not depend on how the parts were shared out, but it refuses inf - inf.
    return (math.fsum if all(map(math.isfinite, products)) else sum)(products) / sum(weights)


def mean_over_ranks(parts: list[tuple[dict[str, Any], int]], ranks: Ranks) -> dict[str, Any]:
    """``mean`` of the parts of all ranks. Every rank must call this."""
    read(values for values, _ in parts)
    return mean(part for share in ranks.all_gather(parts) for part in share)


def largest_over_ranks(values: Mapping[str, float], ranks: Ranks) -> dict[str, float]:
    """Each name's maximum over the ranks that have it. Every rank must call this."""
    largest: dict[str, float] = {}
    for share in ranks.all_gather(values):
        largest.update(
            {name: max(value, largest.get(name, value)) for name, value in share.items()}
        )
    return largest
