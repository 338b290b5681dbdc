"""``trainer.ema``: an exponential moving average of the trained weights."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from safetrain.compat import foreach
from safetrain.runtime.tensors import widen
from safetrain.training.checkpoints import shards
from safetrain.training.optimizers import parameters_of


class WeightAverage:
    """Follows each of the model's parameters that an optimizer trains. No decay, no average."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self._model, self._decay = model, decay
        self._averages: dict[torch.Tensor, torch.Tensor] = {}
        self._updates: dict[torch.Tensor, float] = collections.defaultdict(int)

    def before_update(self, optimizer: Optimizer) -> None:
        """Start from the present value of each parameter that has no average yet."""
        parameters = parameters_of([optimizer]) if self._decay else []
        if new := [p for p in parameters if p not in self._averages and _is_trained(p)]:
            inside = set(self._model.parameters())
            self._averages |= {p: _wide_copy(p) for p in new if p in inside}

    @torch.no_grad()
    def after_update(self, optimizer: Optimizer) -> None:
        """Move the averages of the optimizer's parameters towards their new values."""
        if self._decay is None:
            return
        by_age = collections.defaultdict(list)
        for parameter in (p for p in parameters_of([optimizer]) if p in self._averages):
            self._updates[parameter] += 1
            by_age[self._updates[parameter]].append(parameter)
        for updates, moved in by_age.items():
            # TensorFlow's warm-up: until the decay takes over, about the last ninth of the run.
            weight = max(1 - self._decay, 9 / (10 + updates))
            averages = [shards.local(self._averages[p]) for p in moved]
            foreach.lerp_(averages, [widen(shards.local(p)) for p in moved], weight)

    def update_counts(self) -> dict[str, float]:
        """How far each average is in its warm-up."""
        return {
            n: self._updates[p] for n, p in self._model.named_parameters() if p in self._averages
        }

    @contextlib.contextmanager
    def applied(self) -> Iterator[dict[str, torch.Tensor]]:
        """Let the model hold the average for a block, which gets the trained weights by name."""
        trained = {p: _wide_copy(p) for p in self._averages}
        try:
            self.apply()
            yield {name: trained[p] for name, p in self._model.named_parameters() if p in trained}
        finally:
            _assign(trained)

    def apply(self) -> None:
        """Put the average into the model."""
        _assign(self._averages)

    def resume(self, trained: Mapping[str, torch.Tensor], counts: Mapping[str, float]) -> None:
        """Undo a saved ``applied``: the model holds the average, and goes on from ``trained``."""
        parameters = dict(self._model.named_parameters())
        if self._decay:
            self._averages = {parameters[name]: _wide_copy(parameters[name]) for name in trained}
            # An average that was saved without a count has never had a warm-up.
            self._updates |= {parameters[name]: counts.get(name, math.inf) for name in trained}
        _assign({parameters[n]: shards.like(value, parameters[n]) for n, value in trained.items()})


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and not nn.parameter.is_lazy(parameter)


def _wide_copy(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)


@torch.no_grad()
def _assign(values: Mapping[torch.Tensor, torch.Tensor]) -> None:
    for parameter, value in values.items():
        parameter.copy_(value)
