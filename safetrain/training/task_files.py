"""The one rule for a task's files: it replaces only what it made itself, from the same input.

A list in the output folder says what made each file. It holds checksums, and no names of inputs.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from safetrain.errors import RunFolderError
from safetrain.training import run_folder
from safetrain.training.config.conversion import flatten, to_data
from safetrain.training.config.schema import Config

_LIST = ".results.jsonl"
# These say how a task works and where it writes, or are judged by more than their text.
_NOT_INPUTS = (
    *("trainer", "precision", "optimizer", "scheduler", "trainer_path", "output_dir", "model_part"),
    *("checkpoint", "weights", "input", "export_onnx"),
)


class Maker(NamedTuple):
    task: str
    inputs: str  # A checksum of them all.


class TaskFiles:
    """The files of one task in ``folder``."""

    def __init__(self, folder: Path, config: Config, resumable: Sequence[str]) -> None:
        self.folder, self._task = folder, config.task
        self._inputs = [
            self._identity(config.checkpoint or config.weights),
            config.checkpoint and _first_step(run_folder.locate(config.checkpoint, "checkpoint")),
            _input_settings(config, resumable),
        ]
        self._input = self._identity(config.input)
        self._makers: dict[tuple[str, str], set[Maker]] = {}  # By a file's name and checksum.
        self._bytes_read = 0

    def claim(self, name: str, source: Path | None = None) -> "ResultFile":
        """The file ``name``, if it may be written. ``source`` stands for the ``input`` setting."""
        inputs = ascii([*self._inputs, self._identity(source) if source else self._input])
        maker = Maker(self._task, hashlib.sha256(inputs.encode()).hexdigest())
        return ResultFile(self, name, maker)

    def makers(self, name: str) -> set[Maker]:
        """What made the file as it is now. Nothing, if it is the user's or has been edited."""
        path = self.folder / name
        return self._read().get((name, run_folder.digest(path)), set()) if path.is_file() else set()

    def has_written_in(self, subfolder: str) -> bool:
        """Whether this task has made a file there, from whatever input."""
        return any(
            name.startswith(f"{subfolder}/") and maker.task == self._task
            for (name, _), makers in self._read().items()
            for maker in makers
        )

    def note(self, name: str, content: Path, maker: Maker) -> None:
        """Enter ``content`` as a version of the file ``name``, before it takes that name."""
        with (self.folder / _LIST).open("a", encoding="ascii") as entries:
            entries.write(json.dumps([name, run_folder.digest(content), *maker]) + "\n")

    def _read(self) -> dict[tuple[str, str], set[Maker]]:
        with contextlib.suppress(OSError), (self.folder / _LIST).open("rb") as entries:
            entries.seek(self._bytes_read)
            for line in entries:
                with contextlib.suppress(ValueError, TypeError):  # A torn line vouches for nothing.
                    name, checksum, *maker = json.loads(line)
                    self._makers.setdefault((name, checksum), set()).add(Maker(*maker))
            self._bytes_read = entries.tell()
        return self._makers

    def _identity(self, path: Path | None) -> str | None:
        """A file is its content. A folder is its place, so a run stays itself as it trains on."""
        if path is None:
            return None
        with contextlib.suppress(OSError, ValueError):  # Its reader will say what is wrong.
            if path.is_file():
                return run_folder.digest(path)
            return os.path.relpath(path.resolve(), self.folder.resolve())
        return str(path)


class ResultFile:
    """A file that a task may write, from ``Trainer.result_file``."""

    def __init__(self, files: TaskFiles, name: str, maker: Maker) -> None:
        self.path = files.folder / name
        self._files, self._name, self._maker = files, name, maker
        self._require_free()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """A temporary path to write, which becomes ``path`` when the block ends."""
        with run_folder.replacing(self.path) as partial:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            self._require_free()  # Another process may have written it meanwhile.
            self._files.note(self._name, partial, self._maker)

    def _require_free(self) -> None:
        if os.path.lexists(self.path) and self._maker not in self._files.makers(self._name):
            raise RunFolderError(
                f"the result would overwrite {self.path}, which task={self._maker.task} did not "
                "make from this input; choose another output_dir, or remove that file"
            )


def _first_step(run: Path) -> bytes:
    """The first row of training, which tells a run from an earlier one at the same place."""
    with contextlib.suppress(OSError), (run / run_folder.METRICS).open("rb") as rows:
        return next((row for row in rows if b'"kind": "train"' in row), b"")
    return b""


def _input_settings(config: Config, resumable: Sequence[str]) -> list[tuple[str, Any]]:
    """Any setting may choose the input, but for a number or a flag that a resume could change."""
    settings = {key: value for key, value in to_data(config).items() if key not in _NOT_INPUTS}
    return sorted(
        (key, value)
        for key, value in flatten(settings).items()
        if isinstance(value, str | list) or not any(fnmatchcase(key, p) for p in resumable)
    )
