"""One rank's share of the evaluation batches, with every sample in exactly one share."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from safetrain.runtime import random_streams
from safetrain.training.config.schema import Config
from safetrain.training.data import loaders


def open_sets(
    build: Callable[[], Any], config: Config, device: torch.device
) -> dict[str, "EvaluationData"]:
    """What ``eval_data()`` returned, by the prefix of each set's metrics: ``name/``, or none."""

    def sources() -> dict[str, Any]:
        built = build()
        if isinstance(built, Mapping):
            return {f"{name}/": source for name, source in built.items()}
        return {"": built}

    unused = sources()

    def source(prefix: str) -> Any:
        if prefix not in unused:  # Its generator is spent.
            unused.update(sources())
        return unused.pop(prefix)

    return {
        prefix: EvaluationData(functools.partial(source, prefix), config, device, prefix)
        for prefix in list(unused)
        if unused[prefix] is not None
    }


class EvaluationData:
    """One set of ``eval_data()``, the same at every evaluation."""

    def __init__(
        self, build: Callable[[], Any], config: Config, device: torch.device, prefix: str = ""
    ) -> None:
        self._build, self._config, self._device = build, config, device
        self._origin = "eval_data()" + (f"[{prefix[:-1]!r}]" if prefix else "")
        self._source = self._open()

    def _open(self) -> Any:
        source, settings = self._build(), self._config.trainer
        size, workers = settings.eval_batch_size or settings.batch_size, settings.workers
        return loaders.as_loader(
            source, self._origin, batch_size=size, workers=workers, shuffle=False
        )

    def batches(self, rank: int = 0, size: int = 1) -> Generator[tuple[Any, int], None, None]:
        """Every ``size``-th batch from the ``rank``-th on, with its number of samples."""
        # A generator serves only once.
        source = self._open() if isinstance(self._source, Iterator) else self._source
        key = (self._config.seed, "evaluation")
        if loaders.is_indexed(source):
            batches = loaders.load(source, itertools.islice(_orders(source, key), rank, None, size))
        else:
            every = random_streams.iterate(source, *key, device=self._device)
            batches = (
                (batch, _length(batch)) for batch in itertools.islice(every, rank, None, size)
            )
        for batch, count in batches:
            yield loaders.to_device(batch, self._device), count or 1


def _orders(loader: Any, key: tuple[object, ...]) -> Iterator[loaders.Order]:
    sampler = loader.batch_sampler
    if isinstance(loader.sampler, DistributedSampler):  # It repeats samples to even out the ranks.
        sampler = BatchSampler(range(len(loader.dataset)), loader.batch_size, drop_last=False)
    offset = 0
    for indices in random_streams.iterate(sampler, *key):
        yield loaders.Order(list(indices), key, offset, len(indices))
        offset += len(indices)


def _length(batch: Any) -> int | None:
    """The first dimension of the first array in ``batch``."""
    if hasattr(batch, "shape"):
        return batch.shape[0] if len(batch.shape) else None
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    lengths = map(_length, batch) if isinstance(batch, list | tuple) else ()
    return next((length for length in lengths if length is not None), None)
