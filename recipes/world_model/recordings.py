"""Training batches and held-out episodes from folders of episode files."""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from safetrain.errors import ConfigError

from . import open_loop
from .episode_files import EpisodeReader, checksum, count_steps, find_files
from .replay import Replay
from .settings import DataSettings, OfflineConfig
from .spaces import Arrays, Spaces, Steps, tensors

logger = logging.getLogger("safetrain")

MAX_HELD_OUT_FILES = 32


class Recordings:
    """Endless training batches from ``data.train``. Every file is checked before the first."""

    def __init__(self, config: OfflineConfig) -> None:
        self.config = config
        self._classes = 0
        self.reader = EpisodeReader(config.data, config.model.image_size)
        training, held_out = _split(config.data)
        if held_out:
            logger.info(f"training on {len(training)} files, and scoring on {len(held_out)} others")
            self._fill(map(self._read, training), sum(map(count_steps, training)))
            evaluated = [self._read(path) for path in held_out]
        else:
            logger.info(f"training on the start of {training[0]}, and scoring on its end")
            first, last = _cut(self._read(training[0]))
            self._fill([first], len(first["reward"]))
            evaluated = [last]
        self.held_out = [episode for file in evaluated for episode in _episodes(file)]
        if all(len(episode["reward"]) < 2 for episode in self.held_out):
            file = (held_out or training)[0]
            raise ConfigError(f"{file} has no episode of two steps or more to evaluate on")
        self.spaces = Spaces.of(self.windows(), discrete=self._classes > 0)

    def __iter__(self) -> Iterator[Steps]:
        batch_size, length = self.config.trainer.batch_size, self.config.replay.length
        while True:
            yield tensors(self._encoded(self.replay.sample(batch_size, length)))

    def windows(self) -> Arrays:
        """The held-out sequences that evaluation predicts."""
        return self._encoded(open_loop.spread_windows(self.held_out))

    def state_dict(self) -> dict[str, Any]:
        """Nothing: the files are read again, and the Trainer restores the random stream."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """With these two methods the Trainer neither shards the batches nor skips ahead."""

    def _fill(self, files: Iterable[Arrays], total: int) -> None:
        settings, folder = self.config.replay, self.config.data.train
        self.replay = Replay(max(1, min(total, settings.capacity)))
        for steps in files:
            self.replay.extend({key: value[:, None] for key, value in steps.items()})
        if total < settings.length:
            raise ConfigError(
                f"data.train={folder} has {total} steps to train on; add episodes, or lower "
                f"replay.length from {settings.length}"
            )
        if total > settings.capacity:
            logger.warning(
                f"{folder} has {total:,} steps, and only the last {settings.capacity:,} are used; "
                "raise replay.capacity to use all"
            )

    def _read(self, path: Path) -> Arrays:
        steps = self.reader.read(path)
        if steps["action"].ndim == 1:
            self._classes = max(self._classes, int(steps["action"].max()) + 1)
        return steps

    def _encoded(self, steps: Arrays) -> Arrays:
        if not self._classes:
            return steps
        one_hot = steps["action"][..., None] == np.arange(self._classes)
        return steps | {"action": one_hot.astype(np.float32)}


def _split(data: DataSettings) -> tuple[list[Path], list[Path]]:
    """The files to train on, and the others to evaluate on: none, if there is only one file."""
    files = find_files(data.train, "data.train")
    if data.eval is not None:
        scored = find_files(data.eval, "data.eval")
        # Where one folder holds the other, the inner one has its files to itself.
        if rest := _without(files, scored):
            return rest, _spread(scored)
        if rest := _without(scored, files):
            return files, _spread(rest)
        logger.info("data.eval has the files of data.train, so a tenth of them is held out")
    held_out = _spread(files[::-10]) if files[1:] else []
    training = _without(files, held_out)
    return (training, held_out) if training else (files[:1], [])


def _without(files: list[Path], others: list[Path]) -> list[Path]:
    """Those of ``files`` that are none of ``others``, nor a copy of one."""
    sizes = {path.stat().st_size for path in others}
    taken = set(map(checksum, others))
    return [p for p in files if p.stat().st_size not in sizes or checksum(p) not in taken]


def _cut(steps: Arrays) -> tuple[Arrays, Arrays]:
    """A lone file's steps to train on, and its last tenth, or enough for an open-loop window."""
    count = len(steps["reward"])
    cut = count - max(count // 10, min(open_loop.CONTEXT + open_loop.HORIZON, count // 3), 1)
    first, last = ({key: value[part] for key, value in steps.items()} for part in np.s_[:cut, cut:])
    last["is_first"][0] = True
    return first, last


def _spread(files: list[Path]) -> list[Path]:
    return files[:: math.ceil(len(files) / MAX_HELD_OUT_FILES)]


def _episodes(steps: Arrays) -> list[Arrays]:
    """A file cut wherever an episode starts."""
    starts = np.flatnonzero(steps["is_first"]).tolist()
    return [
        {key: value[start:stop] for key, value in steps.items()}
        for start, stop in zip(starts, [*starts[1:], None], strict=True)
    ]
