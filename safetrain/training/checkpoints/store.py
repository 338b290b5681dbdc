"""The ``checkpoints/`` folder. Each is written aside, checksummed, then renamed into place."""

import json
import logging
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetrain import atomic, plain_state
from safetrain.errors import RunFolderError
from safetrain.runtime.ranks import Ranks
from safetrain.training import run_folder
from safetrain.training.checkpoints import encoding, weights
from safetrain.training.checkpoints.shards import ShardWriter

logger = logging.getLogger("safetrain")

FORMAT_VERSION = 2
_MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)")


class CheckpointStore:
    """The checkpoints of one run folder."""

    def __init__(self, run: Path, ranks: Ranks) -> None:
        self._folder, self._ranks = run / run_folder.CHECKPOINTS, ranks
        self._partial = self._folder / ".partial"

    def path(self, step: int) -> Path:
        """Where the checkpoint of ``step`` is, or would be."""
        return self._folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        matches = (_NAME.fullmatch(path.name) for path in self._folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def save(
        self, step: int, tensors: Mapping[str, Any], shared: Mapping[str, Any], own: Any
    ) -> None:
        """Save the weights, the ``shared`` parts and each rank's ``own``. All ranks call this."""
        shards = ShardWriter()
        parts = {
            name: plain_state.encode(part, name, shards.stand_in) for name, part in shared.items()
        }
        parts["ranks"] = self._ranks.gather(plain_state.encode(own, "state"))
        try:
            self._ranks.on_main(lambda: self._begin(step))
            with run_folder.writing(self.path(step)):
                shards.write(self._partial)
            self._ranks.on_main(lambda: self._commit(step, tensors, parts))
        finally:
            if self._ranks.is_main:
                shutil.rmtree(self._partial, ignore_errors=True)

    def _begin(self, step: int) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)
        with run_folder.writing(self.path(step)):
            self._partial.mkdir(parents=True)

    def _commit(self, step: int, tensors: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
        partial = self._partial
        with run_folder.writing(self.path(step)):
            if tensors:
                weights.write(tensors, partial / run_folder.WEIGHTS)
            for name, part in parts.items():
                encoding.write(part, partial / f"{name}.pt")
            files = sorted(path for path in partial.rglob("*") if path.is_file())
            digests = {
                path.relative_to(partial).as_posix(): run_folder.digest(path) for path in files
            }
            manifest = {"format_version": FORMAT_VERSION, "sha256": digests}
            (partial / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            for path in (*partial.rglob("*"), partial):
                atomic.sync(path)
            partial.rename(self.path(step))
            atomic.sync(self._folder)
            atomic.sync(self._folder.parent)

    def prune(self, keep: int, best: Collection[int | None]) -> None:
        """Remove all but the newest ``keep`` checkpoints and those of the ``best`` steps."""
        for step in self.steps()[:-keep]:
            if step not in best:
                with run_folder.writing(self._folder):
                    # Renamed first, so that a kill leaves no half of a checkpoint under its name.
                    self.path(step).rename(self._partial)
                    shutil.rmtree(self._partial)

    def newest_intact(self) -> Path | None:
        """The newest checkpoint that matches its checksums; None if the run has saved none."""
        faults: list[str] = []
        for path in map(self.path, reversed(self.steps())):
            if (fault := find_damage(path)) is None:
                for message in faults:
                    logger.warning("%s; using %s instead", message, path.name)
                return path
            faults.append(fault)
        if faults:
            remedy = f"restore one from a backup, or remove {self._folder} to start again"
            raise RunFolderError(f"{faults[0]}, and no earlier checkpoint is intact; {remedy}")
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints beyond ``step``, whose steps the run will now repeat."""
        for path in (self.path(later) for later in self.steps() if later > step):
            target = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(target, ignore_errors=True)
            with run_folder.writing(target):
                path.rename(target)


def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. A newer format is refused, not passed over."""
    name = _MANIFEST
    try:
        manifest = json.loads((checkpoint / name).read_bytes())
        run_folder.require_known_version(manifest["format_version"], checkpoint, FORMAT_VERSION)
        for name, digest in manifest["sha256"].items():
            if run_folder.digest(checkpoint / name) != digest:
                return f"{checkpoint} is damaged: {name} is truncated or corrupt"
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{checkpoint} is damaged: {name} is missing or unreadable"
    return None
