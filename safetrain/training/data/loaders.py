"""Loading batches of a map-style dataset so that workers and ranks do not change their bits."""

import copy
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from safetrain.errors import ConfigError, SafetrainError
from safetrain.runtime import random_streams
from safetrain.training import signals


class Order(NamedTuple):
    """One batch to load: its indices, the key and offset that seed them, and a note to pass on."""

    indices: list[Any]
    key: tuple[object, ...]
    offset: int
    note: Any


def as_loader(data: Any, origin: str, *, batch_size: int, workers: int, shuffle: bool) -> Any:
    """A dataset in a DataLoader; an iterable of batches as it is."""
    if isinstance(data, IterableDataset):
        # Workers would each yield every sample, unless the dataset divides them itself.
        return DataLoader(data, batch_size, generator=torch.Generator())
    if isinstance(data, Dataset) or hasattr(data, "__getitems__") or _is_bare_dataset(data):
        if len(data) == 0:
            raise ConfigError(f"{origin} returned an empty dataset")
        pin = torch.cuda.is_initialized()
        return DataLoader(data, batch_size, shuffle, num_workers=workers, pin_memory=pin)
    if not isinstance(data, Iterable):
        expected = "a Dataset, a DataLoader or an iterable of batches"
        raise ConfigError(f"{origin} returned {type(data).__name__}; it must return {expected}")
    return data


def _is_bare_dataset(data: Any) -> bool:
    return (
        hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "__iter__")
    )


def is_indexed(data: Any) -> bool:
    """Whether ``data`` is a DataLoader whose batches can be fetched by index, in any order."""
    return (
        isinstance(data, DataLoader)
        and type(data).__iter__ is DataLoader.__iter__
        and data.batch_sampler is not None
        and not isinstance(data.dataset, IterableDataset)
    )


def load(loader: DataLoader[Any], orders: Iterable[Order]) -> Iterator[tuple[Any, Any]]:
    """Each order's batch and note, with the dataset, collation and workers of ``loader``."""
    fetching = DataLoader(
        _OrderedBatches(loader.dataset, loader.collate_fn),
        batch_size=None,
        sampler=orders,
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        generator=torch.Generator(),  # Otherwise, starting to iterate draws from the global stream.
    )
    try:
        for batch, note in fetching:
            if isinstance(batch, SafetrainError):
                raise batch
            yield batch, note
    except BaseException as error:
        # The traceback would keep the workers alive, and they ignore the SIGTERM sent at exit.
        traceback.clear_frames(error.__traceback__)
        raise


class _OrderedBatches(Dataset[tuple[Any, Any]]):
    def __init__(self, dataset: Dataset[Any], collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, order: Order) -> tuple[Any, Any]:
        samples = []
        with random_streams.set_aside():
            try:
                for position, index in enumerate(order.indices, order.offset):
                    random_streams.reseed(*order.key, position)
                    samples.append(self.dataset[index])
                return self.collate(samples), order.note
            except SafetrainError as error:
                # Raised in a worker, it would arrive with a traceback pasted into its message.
                return error, order.note


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(user_function: Callable[[int], None] | None, worker: int) -> None:
    signals.ignore_in_worker()
    if user_function is not None:
        user_function(worker)


def to_device(batch: Any, device: torch.device) -> Any:
    """``batch`` with its tensors on ``device``, through any nesting of the usual containers."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, to_device(getattr(batch, field.name), device))
        return record
    return batch
