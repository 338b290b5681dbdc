"""The replay buffer."""

from typing import Any, NamedTuple

import numpy as np
import torch

from safetrain.errors import ConfigError

from .spaces import Arrays


class Places(NamedTuple):
    """Where a batch lies: rows of shape (length, batch_size), and each sequence's stream."""

    rows: np.ndarray
    streams: np.ndarray


class Replay:
    """A ring of the newest steps of several streams, in host memory and in their own dtypes.

    Each stream is one environment's episodes end to end. A sampled sequence may span several of
    them, since ``is_first`` resets the model's state.
    """

    def __init__(self, capacity: int, streams: int = 1) -> None:
        self.rows, self.streams = capacity // streams, streams
        self._written = 0
        # The start and the stream of the next sequence that ``newest_first`` has not yet given.
        self._unseen = (0, 0)
        self._storage: Arrays = {}

    def __len__(self) -> int:
        """Steps held of each stream."""
        return min(self._written, self.rows)

    def extend(self, steps: Arrays) -> None:
        """Append steps of shape (time, streams, ...) in place of the oldest."""
        if not self._storage:
            self._allocate(steps)
        count = min(len(steps["reward"]), self.rows)
        rows = (self._written + np.arange(count)) % self.rows
        for key, store in self._storage.items():
            store[rows] = steps[key][-count:]
        self._written += count

    def sample(self, batch_size: int, length: int) -> Arrays:
        """Uniformly drawn sequences, of shape (length, batch_size, ...)."""
        return self.read(self.draw(batch_size, length))

    def draw(self, batch_size: int, length: int, *, newest_first: bool = False) -> Places:
        """Uniform places, from torch's stream, which the Trainer seeds per rank and checkpoints.

        With ``newest_first``, each new stretch of ``length`` steps comes once ahead of those.
        """
        first = self._written - len(self)
        starts = first + torch.randint(len(self) - length + 1, (batch_size,)).numpy()
        streams = torch.randint(self.streams, (batch_size,)).numpy()
        for index in range(batch_size if newest_first else 0):
            start, stream = max(self._unseen, (first, 0))
            if start + length > self._written:
                break
            starts[index], streams[index] = start, stream
            self._unseen = (start, stream + 1) if stream + 1 < self.streams else (start + length, 0)
        return Places((starts + np.arange(length)[:, None]) % self.rows, streams)

    def read(self, places: Places) -> Arrays:
        batch = {key: store[places] for key, store in self._storage.items()}
        # The model meets a sequence's first step with no state, as it does a new episode.
        batch["is_first"][0] = True
        return batch

    def write(self, key: str, places: Places, values: np.ndarray) -> None:
        self._storage[key][places] = values

    @property
    def newest(self) -> Places:
        """The last step of each stream."""
        return Places(np.array([[(self._written - 1) % self.rows]]), np.arange(self.streams))

    def state_dict(self) -> dict[str, Any]:
        """Views of the steps, oldest first: a copy would double the memory of a full buffer."""
        spans = [(self._oldest, len(self)), (0, self._oldest)]
        parts = [
            {key: store[start:stop] for key, store in self._storage.items()}
            for start, stop in spans
            if start < stop
        ]
        start, stream = self._unseen
        return {"parts": parts, "unseen": (self._written - start, stream)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the saved steps, or the newest of them if the capacity has shrunk."""
        self._written = 0
        for part in state["parts"]:
            self.extend(part)
        steps, stream = state.get("unseen", (0, 0))
        self._unseen = (self._written - steps, stream)

    @property
    def _oldest(self) -> int:
        return (self._written - len(self)) % self.rows

    def _allocate(self, steps: Arrays) -> None:
        try:
            self._storage = {
                key: np.empty((self.rows, *value.shape[1:]), value.dtype)
                for key, value in steps.items()
            }
        except MemoryError:
            size = self.rows * sum(value[0].nbytes for value in steps.values())
            raise ConfigError(
                f"the replay buffer needs {size / 2**30:,.0f} GiB; lower replay.capacity"
            ) from None
