"""Reads the ``.npz`` files that DreamerV2, DreamerV3 and the PyTorch ports write."""

import contextlib
import hashlib
import logging
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from safetrain.errors import ConfigError

from .observations import PIXEL_RANGES, as_pixels, has_image_shape, merge
from .settings import DataSettings
from .spaces import Arrays

logger = logging.getLogger("safetrain")

REQUIRED = ("action", "reward", "is_first", "is_terminal")
# Only current DreamerV3 writes this key, and only there does a row's action follow its observation.
CHUNK_MARK = "stepid"
BOOKKEEPING = {*REQUIRED, CHUNK_MARK, "is_last", "discount", "logprob", "reset", "consec", "id"}
# Logged values, and the writer's own model states.
BOOKKEEPING_PREFIXES = ("log_", "log/", "enc/", "dyn/", "dec/", "deter", "stoch")
# Each index becomes a one-hot vector: at this limit, 256 MiB for a batch of 16 x 64.
MAX_ACTION_INDEX = 65_535
# Where Windows, macOS, NAS boxes and fsck keep deleted files and copies. Linux hides its own.
SYSTEM_FOLDERS = {
    "$RECYCLE.BIN",
    "System Volume Information",
    "__MACOSX",
    "@eaDir",
    "#recycle",
    "lost+found",
}
READ_ERRORS = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, NotImplementedError)


def find_files(folder: Path | None, key: str) -> list[Path]:
    """The episode files under ``folder``, whose names put them in order of time."""
    if folder is None:
        raise ConfigError(f"{key} is not set; give {key}=DIR, a folder of .npz episodes")
    if not folder.is_dir():
        raise ConfigError(f"{key}={folder} is not a folder; give a folder of .npz episodes")
    files = list(_walk(folder, set()))
    if not files:
        raise ConfigError(f"{key}={folder} holds no .npz file; give a folder of episodes")
    return files


def checksum(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; repair or remove it") from None


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of one file or folder."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _walk(folder: Path, seen: set[tuple[int, int]]) -> Iterator[Path]:
    """Each .npz once, in order, also through links, and none that is hidden or thrown away."""
    try:
        seen.add(_identity(folder))
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name in SYSTEM_FOLDERS:
                continue
            if (path.is_dir() or path.suffix.lower() == ".npz") and _identity(path) not in seen:
                seen.add(_identity(path))
                yield from _walk(path, seen) if path.is_dir() else [path]
    except OSError as error:
        remedy = "repair or remove it"
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}; {remedy}") from None


def count_steps(path: Path) -> int:
    """A file's rows, without reading its observations. Its faults are the reader's to report."""
    with (
        contextlib.suppress(KeyError, MemoryError, *READ_ERRORS),
        path.open("rb") as file,
        np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
    ):
        return np.size(archive["reward"])
    return 0


class EpisodeReader:
    """Reads files into the agent's form, and holds them all to the layout of the first.

    A discrete action that is stored as an index stays one: only all files tell how many there are.
    """

    def __init__(self, settings: DataSettings, image_size: int) -> None:
        self.settings, self.image_size = settings, image_size
        # Black and white of each array with a picture's shape, or None if it is no picture.
        self._pixel_ranges: dict[str, tuple[float, float] | None] = {}
        self._first: tuple[Path, dict[str, str]] | None = None

    def read(self, path: Path) -> Arrays:
        arrays, is_chunk = self._load(path)
        actions = arrays["action"]
        is_column = actions.ndim > 1 and actions.size == len(actions) and actions.dtype.kind != "f"
        if self.settings.by_shape and is_column:
            arrays["action"] = actions.ravel()
        for key, value in arrays.items():
            if fault := _find_fault(key, value, arrays["reward"]):
                raise ConfigError(f"{path}: {key!r} {fault}; repair or remove the file")
        parts = {key: value for key, value in arrays.items() if key not in REQUIRED}
        observations = [self._observation(path, key, value) for key, value in parts.items()]
        actions = _actions(arrays["action"], is_chunk)
        self._require_same_layout(path, parts | {"action": actions})
        steps = merge(observations, self.image_size) | {
            "action": actions,
            "reward": arrays["reward"].ravel().astype(np.float32),
            "is_first": arrays["is_first"].ravel().astype(bool),
            "is_terminal": arrays["is_terminal"].ravel().astype(bool),
        }
        # Whatever came before a file's first row, it was not the end of the file read before it.
        steps["is_first"][0] = True
        return steps

    def _observation(self, path: Path, key: str, values: np.ndarray) -> np.ndarray:
        """A picture as uint8, whatever it was stored as, and anything else as it is."""
        shape = values.shape[1:]
        has_colours = len(shape) == 3 and min(shape) in (1, 3, 4)
        # Integers on a grid of another depth are more likely symbols.
        may_be_pixels = values.dtype.kind == "f" or (values.dtype.itemsize > 1 and has_colours)
        if not (self.settings.by_shape and has_image_shape(shape) and may_be_pixels):
            return values
        low, high, given = values.min(), values.max(), self.settings.pixel_range
        if key not in self._pixel_ranges:
            usual = PIXEL_RANGES if values.dtype.kind == "f" else [(0, 255)]
            fitting = (span for span in usual if span[0] <= low and high <= span[1])
            self._pixel_ranges[key] = span = given or next(fitting, None)
            if span:
                logger.info(f"{key!r} is read as pictures with pixels from {span[0]} to {span[1]}")
        span = self._pixel_ranges[key]
        if span is None and not has_colours:
            return values
        if span is None or not (given or (span[0] <= low and high <= span[1])):
            raise ConfigError(
                f"{path}: {key!r} has a picture's shape, and values from {low:g} to {high:g}; set "
                "data.pixel_range=[BLACK,WHITE], or data.by_shape=false to read it as a vector"
            )
        return as_pixels(values, *span)

    def _load(self, path: Path) -> tuple[Arrays, bool]:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                keys = [*REQUIRED, *(self.settings.observations or _observation_keys(archive))]
                arrays = {key: np.asarray(archive[key]) for key in keys if key in archive}
                present = sorted(archive)
        except READ_ERRORS as error:
            raise ConfigError(
                f"{path} is truncated or is not an .npz of plain arrays ({error}); remove it, or "
                "name the keys to read in data.observations"
            ) from error
        except MemoryError as error:
            raise ConfigError(
                f"{path} does not fit in memory ({error}); split or remove it"
            ) from None
        missing = [f"key {key!r}" for key in keys if key not in arrays]
        if missing or len(keys) == len(REQUIRED):
            lacks = " and no ".join(missing) or "observation"
            raise ConfigError(f"{path} has no {lacks}; its keys are {present}")
        return arrays, CHUNK_MARK in present

    def _require_same_layout(self, path: Path, arrays: Arrays) -> None:
        layout = {key: _describe(value) for key, value in arrays.items()}
        self._first = first, expected = self._first or (path, layout)
        for key in sorted(layout | expected):
            here, there = layout.get(key, "missing"), expected.get(key, "missing")
            if here != there:
                raise ConfigError(
                    f"{path}: {key!r} is {here}, but in {first} it is {there}; "
                    "use the episodes of one task"
                )


def _observation_keys(keys: Iterable[str]) -> list[str]:
    return sorted(
        key for key in set(keys) - BOOKKEEPING if not key.startswith(BOOKKEEPING_PREFIXES)
    )


def _find_fault(key: str, value: np.ndarray, rewards: np.ndarray) -> str | None:
    if value.dtype.kind not in "biuf":
        return f"holds {value.dtype}, not numbers"
    if value.ndim == 0 or value.size == 0:
        return "has no rows"
    if rewards.ndim and len(value) != len(rewards):
        return f"has {len(value)} rows, but 'reward' has {len(rewards)}"
    if key in REQUIRED and key != "action" and value.size != len(value):
        return f"has the shape {value.shape}, not one number a row"
    if key == "action" and _is_index(value) and value.min() < 0:
        return f"has the negative index {value.min()}, and continuous actions must be floats"
    if key == "action" and _is_index(value) and int(value.max()) > MAX_ACTION_INDEX:
        limit = f"the limit is {MAX_ACTION_INDEX:,}"
        return f"has the index {value.max():,} in row {value.argmax()}, and {limit}"
    if value.dtype.kind == "f":
        # The comparison is false for NaN, and for a double that fp32 cannot hold.
        finite = (np.abs(value) <= np.finfo(np.float32).max).reshape(len(value), -1).all(-1)
        if not finite.all():
            return f"is not finite in row {finite.argmin()}"
    return None


def _is_index(actions: np.ndarray) -> bool:
    return actions.ndim == 1 and actions.dtype.kind != "f"


def _actions(stored: np.ndarray, is_chunk: bool) -> np.ndarray:
    """The action that led to each row. The first row's is unknown, and the model ignores it."""
    actions = np.roll(stored, 1, axis=0) if is_chunk else stored
    if _is_index(actions):
        return actions.astype(np.int64)
    return actions.reshape(len(actions), -1).astype(np.float32)


def _describe(value: np.ndarray) -> str:
    kind = "uint8" if value.dtype == np.uint8 else "numbers"
    return f"{kind} of shape {value.shape[1:]}"
