"""The one rule for a task's files: it replaces only what it made itself, from the same input.

A list in the output folder says what made each file. It holds checksums, and no names of inputs.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain.errors import RunFolderError
from safetrain.training import run_folder
from safetrain.training.config.conversion import flatten
from safetrain.training.config.origin import shareable
from safetrain.training.config.schema import Config

LIST = ".results.jsonl"
# These say how a task works and where it writes, or are judged by more than their text.
_NOT_INPUTS = (
    *("trainer", "precision", "optimizer", "scheduler", "trainer_path", "output_dir", "model_part"),
    *("checkpoint", "weights", "input"),
)


class TaskFiles:
    """The files of one task in ``folder``."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.folder, self.config = folder, config
        self._inputs = [self._identity(config.checkpoint or config.weights), _names_in(config)]
        self._input = self._identity(config.input)
        self._lines: set[bytes] = set()
        self._bytes_read = 0

    def claim(self, name: str, source: Path | None = None) -> "ResultFile":
        """The file ``name``, if it may be written. ``source`` stands for the ``input`` setting."""
        inputs = [*self._inputs, self._identity(source) if source else self._input]
        file = ResultFile(
            self, self.folder / name, hashlib.sha256(ascii(inputs).encode()).hexdigest()
        )
        self.require_free(file)
        return file

    def require_free(self, file: "ResultFile") -> None:
        path = file.path
        if os.path.lexists(path) and not (
            path.is_file() and self._entry(file, path) in self._list()
        ):
            raise RunFolderError(
                f"the result would overwrite {path}, which task={self.config.task} did not make "
                "from this input; choose another output_dir, or remove that file"
            )

    def has_written_in(self, name: str) -> bool:
        """Whether this task has made a file in the subfolder ``name``, from whatever input."""
        start = json.dumps([self.config.task, f"{name}/"])[:-2].encode()
        return any(line.startswith(start) for line in self._list())

    def note(self, file: "ResultFile", content: Path) -> None:
        """Enter ``content`` as a version of ``file``, before it takes that name."""
        with (self.folder / LIST).open("ab") as entries:
            entries.write(self._entry(file, content) + b"\n")

    def _entry(self, file: "ResultFile", content: Path) -> bytes:
        name = Path(os.path.relpath(file.path, self.folder)).as_posix()
        return json.dumps(
            [self.config.task, name, file.inputs, run_folder.digest(content)]
        ).encode()

    def _list(self) -> set[bytes]:
        with contextlib.suppress(OSError), (self.folder / LIST).open("rb") as entries:
            entries.seek(self._bytes_read)
            self._lines.update(entries.read().splitlines())
            self._bytes_read = entries.tell()
        return self._lines

    def _identity(self, path: Path | None) -> str | None:
        """A file is its content. A folder is its place, so a run stays itself as it trains on."""
        if path is None:
            return None
        with contextlib.suppress(
            OSError, ValueError
        ):  # Or whoever reads it will say what is wrong.
            if path.is_file():
                return run_folder.digest(path)
            return os.path.relpath(path.resolve(), self.folder.resolve())
        return str(path)


@dataclass(frozen=True)
class ResultFile:
    """A file that a task may write."""

    _files: TaskFiles
    path: Path
    inputs: str

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """A temporary path to write, which becomes ``path`` when the block ends."""
        with run_folder.replacing(self.path) as partial:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            self._files.require_free(self)  # Another process may have written it meanwhile.
            self._files.note(self, partial)


def _names_in(config: Config) -> list[tuple[str, Any]]:
    """The settings that name something, such as a data set. A number only tunes the work."""
    settings = {key: value for key, value in shareable(config).items() if key not in _NOT_INPUTS}
    named = (item for item in flatten(settings).items() if isinstance(item[1], str | list))
    return sorted(item for item in named if item[1])
