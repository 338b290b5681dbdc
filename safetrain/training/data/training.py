"""This rank's training batches, from a position that a checkpoint can hold."""

import itertools
import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from safetrain.errors import ConfigError
from safetrain.runtime import random_streams
from safetrain.runtime.ranks import Ranks
from safetrain.training.config.schema import Config
from safetrain.training.data import loaders

Item = TypeVar("Item")
# An epoch, and how much of it all ranks together have used: samples of a dataset, or batches of an
# iterable. It does not depend on the number of ranks, which may change at a resume.
Position = tuple[int, int]


class TrainingData:
    """What ``train_data()`` returned, iterated epoch after epoch."""

    def __init__(
        self,
        build: Callable[[], Any],
        config: Config,
        ranks: Ranks,
        device: torch.device,
        with_parameters: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> None:
        self.position: Position = (0, 0)
        self._extra_steps = 0.0  # Beyond what the epochs would take at the present pace.
        self._build, self._config, self._ranks, self._device = build, config, ranks, device
        self._with_parameters = with_parameters
        source = build()
        has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self._stateful = source if has_state else None
        self._source = self._as_loader(source)
        self._manages_itself = has_state and not loaders.is_indexed(self._source)
        self._epoch_length = self._batches_per_epoch() if config.trainer.epoch_limit else None

    @property
    def has_state(self) -> bool:
        """Whether drawing a batch changes something that a checkpoint holds."""
        return self._stateful is not None

    def agree_on_length(self) -> None:
        """Reckon by the rank with the least data, as it ends the run. All ranks must call this."""
        lengths = self._ranks.all_gather(self._epoch_length)
        self._epoch_length = min(length or 0 for length in lengths)

    def _as_loader(self, source: Any) -> Any:
        size, workers = self._config.trainer.batch_size, self._config.trainer.workers
        return loaders.as_loader(
            source, "train_data()", batch_size=size, workers=workers, shuffle=True
        )

    def total_steps(self) -> int | None:
        """The length of the run in updates, if the config and the length of the data tell it."""
        settings, pace = self._config.trainer, self._steps_per_epoch()
        # Rounded first, since a product such as 3 * (10 / 3) may land just above a whole number.
        steps = math.ceil(round((settings.epoch_limit or 0) * pace + self._extra_steps, 6))
        return min(filter(None, (settings.max_steps, steps if pace else None)), default=None)

    def pace(self) -> dict[str, float]:
        """What a resume needs to reckon the run's length, if it changes the size of an update."""
        return {"steps_per_epoch": self._steps_per_epoch(), "extra_steps": self._extra_steps}

    def continue_pace(self, saved: Mapping[str, float], step: int) -> None:
        """Count the steps so far as they were taken, and the rest at the present pace."""
        before, now = saved["steps_per_epoch"], self._steps_per_epoch()
        self._extra_steps = saved["extra_steps"]
        if before and now and before != now:
            epochs_done = (step - self._extra_steps) / before
            self._extra_steps = step - math.floor(epochs_done * now)

    def _steps_per_epoch(self) -> float:
        return (self._epoch_length or 0) / self._config.trainer.accumulate

    def _batches_per_epoch(self) -> int | None:
        try:
            if self._manages_itself:
                return len(self._source)
            if loaders.is_indexed(self._source):
                return len(_Shares(self._source, self._ranks))
            return math.ceil(len(self._source) / self._ranks.size)
        except TypeError:
            return None

    def own_state(self) -> Any:
        """The state that the data keeps itself, which differs from rank to rank."""
        return None if self._stateful is None else self._stateful.state_dict()

    def load_own_state(self, state: Any) -> None:
        """Put back what ``own_state`` returned."""
        if self._stateful is not None:
            self._stateful.load_state_dict(state)

    def batches(self) -> Generator[Any, None, None]:
        """The batches from ``position`` on. Close the generator to stop the loader's workers."""
        if self._manages_itself:
            # An agent runs the model to make its next batch. A loader does not.
            is_loader = isinstance(self._stateful, DataLoader)
            call = operator.call if is_loader else self._with_parameters
            own = self._over_epochs(self._own_epoch)
            batches = iter(lambda: call(lambda: next(own, None)), None)
        elif loaders.is_indexed(self._source):
            orders = (order for order, _ in self._over_epochs(self._indexed_epoch))
            batches = loaders.load(self._source, orders)
        else:
            batches = self._over_epochs(self._iterable_epoch)
        for batch, position in batches:
            moved, self.position = loaders.to_device(batch, self._device), position
            yield moved

    def _over_epochs(
        self, one_epoch: Callable[[int, int], Iterable[tuple[Item, int]]]
    ) -> Iterator[tuple[Item, Position]]:
        epoch, used = self.position
        limit = self._config.trainer.epoch_limit
        while limit is None or epoch < limit:
            empty = used == 0
            for item, used_after in one_epoch(epoch, used):
                empty = False
                yield item, (epoch, used_after)
            if empty:
                raise ConfigError(
                    f"train_data() gave no batch in epoch {epoch + 1}; it must hold at least one, "
                    "and start again each time it is iterated"
                )
            epoch, used = epoch + 1, 0

    def _own_epoch(self, epoch: int, used: int) -> Iterator[tuple[Any, int]]:
        for number, batch in enumerate(self._source, used + 1):
            yield batch, number
        self.position = (epoch + 1, 0)  # Its own state may be back at its start by now.

    def _indexed_epoch(self, epoch: int, used: int) -> Iterator[tuple[loaders.Order, int]]:
        shares = _Shares(self._source, self._ranks)
        key = (self._config.seed, "sample", epoch, shares.stream)
        for indices, offset, end in shares.of_epoch(self._config.seed, epoch, used):
            yield loaders.Order(indices, key, offset, (epoch, end)), end

    def _iterable_epoch(self, epoch: int, used: int) -> Iterator[tuple[Any, int]]:
        source, key = self._source, (self._config.seed, "batches", epoch)
        if epoch > 0 and isinstance(source, Iterator):  # A generator serves for one epoch only.
            with random_streams.set_aside(self._device):
                random_streams.reseed(*key, "build", device=self._device)
                source = self._as_loader(self._build())
        _prepare_samplers(source, self._config.seed, epoch)
        batches = random_streams.iterate(source, *key, device=self._device)
        for turn in _chunks(itertools.islice(batches, used, None), self._ranks.size):
            used += len(turn)
            yield turn[self._ranks.rank % len(turn)], used


class _Shares:
    """One rank's part of each batch. N ranks see what one would with N times the batch size."""

    def __init__(self, loader: DataLoader[Any], ranks: Ranks) -> None:
        self._loader = loader
        divided = any(isinstance(sampler, DistributedSampler) for sampler in _samplers(loader))
        self._rank, self._size = (0, 1) if divided else (ranks.rank, ranks.size)
        self.stream = ranks.rank if divided else 0
        sampler: Any = loader.batch_sampler
        # A batch sampler of the user's has its reasons for each batch, so ranks take whole ones.
        self._whole_batches = type(sampler) is not BatchSampler
        if not self._whole_batches:
            size = sampler.batch_size * self._size
            sampler = BatchSampler(sampler.sampler, size, sampler.drop_last)
        self._sampler = sampler

    def __len__(self) -> int:
        return math.ceil(len(self._sampler) / (self._size if self._whole_batches else 1))

    def of_epoch(self, seed: int, epoch: int, used: int) -> Iterator[tuple[list[Any], int, int]]:
        """Per batch after ``used`` samples: the indices, where they start, where all ranks' end."""
        _prepare_samplers(self._loader, seed, epoch)
        # In chunks, because changing streams costs far more than drawing one batch's indices.
        chunks = random_streams.iterate(_chunks(self._sampler, 64), seed, "order", epoch)
        batches = _after(itertools.chain.from_iterable(chunks), used)
        for turn in _chunks(batches, self._size if self._whole_batches else 1):
            parts = turn if self._whole_batches else _split_evenly(turn[0], self._size)
            mine = self._rank % len(parts)
            offset = used + sum(map(len, parts[:mine]))
            used += sum(map(len, turn))
            yield parts[mine], offset, used


def _samplers(loader: Any) -> list[Any]:
    if not isinstance(loader, DataLoader):
        return []
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def _prepare_samplers(loader: Any, seed: int, epoch: int) -> None:
    """Make the order of an epoch depend on nothing that happened in the epochs before it."""
    for sampler in _samplers(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        if isinstance(getattr(sampler, "generator", None), torch.Generator):
            sampler.generator.manual_seed(random_streams.derive_seeds(seed, "order", epoch)[0])


def _after(batches: Iterable[Sequence[Any]], used: int) -> Iterator[list[Any]]:
    for batch in batches:
        if used < len(batch):
            yield list(batch)[used:]
        used = max(0, used - len(batch))


def _split_evenly(indices: list[Any], parts: int) -> list[list[Any]]:
    """Equal parts. As in torch's DistributedSampler, a few samples repeat to fill the last."""
    padded = itertools.islice(itertools.cycle(indices), math.ceil(len(indices) / parts) * parts)
    return list(_chunks(padded, math.ceil(len(indices) / parts)))


def _chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk
