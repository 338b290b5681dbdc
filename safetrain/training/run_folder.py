"""The run folder: claiming it, and writing files there that are whole or absent."""

import contextlib
import errno
import hashlib
import itertools
import json
import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from omegaconf import OmegaConf

from safetrain import atomic
from safetrain.errors import ConfigError, RunFolderError
from safetrain.report.records import PICTURE_LIST

FORMAT_VERSION = 1
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
WEIGHTS = "model.safetensors"
CHECKPOINTS = "checkpoints"
PICTURES = "pictures"
REPORT = "report.html"
_LOCK = ".lock"


def require_known_version(version: object, source: object, newest: int = FORMAT_VERSION) -> None:
    """Refuse a file that a later release wrote."""
    if not isinstance(version, int) or version > newest:
        raise RunFolderError(
            f"{source} has format version {version}, and this safetrain reads up to version "
            f"{newest}; upgrade safetrain"
        )


def locate(path: Path, key: str) -> Path:
    """The run folder that ``path`` is, or that holds the checkpoint ``path``."""
    if not path.exists():
        raise ConfigError(f"{key}={path} does not exist")
    if path.is_file():
        raise ConfigError(f"{key}={path} is a file; give a run folder, or use weights=FILE")
    path = path.absolute()
    inside = path.parent.name == CHECKPOINTS and not (path / CONFIG).exists()
    folder = path.parent.parent if inside else path
    if not (folder / CONFIG).is_file():
        raise ConfigError(f"{key}={path} is not a run folder: it has no {CONFIG}")
    return folder


def holds_run(folder: Path) -> bool:
    """Whether a new run here would overwrite anything."""
    if (folder / SUMMARY).exists() and "task" not in read_summary(folder):
        return True
    return any((folder / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS, WEIGHTS, REPORT))


def read_summary(folder: Path) -> dict[str, Any]:
    """The folder's ``summary.json``; empty if there is none to read."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def require_unused(folder: Path) -> None:
    """Refuse to start a new run over another."""
    if (folder / CONFIG).exists() and (folder / METRICS).exists():
        remedy = f"continue it with resume={folder}, or choose another output_dir"
        raise RunFolderError(f"{folder} already holds a run; {remedy}")
    for name in (CONFIG, METRICS, CHECKPOINTS, WEIGHTS, REPORT, SUMMARY):
        if (folder / name).exists():
            raise RunFolderError(
                f"{folder} already holds a run's {name}, or a file of that name, which a new run "
                "would replace; move it, or choose another output_dir"
            )


def release(folder: Path) -> None:
    """Undo the start of a run that failed in its first step, so that the folder can be reused."""
    for name in (CONFIG, METRICS, PICTURE_LIST):
        (folder / name).unlink(missing_ok=True)


def create(requested: Path | None, name: str) -> Path:
    """Make the folder ``requested``, or else a new one under ``runs/``."""
    if requested is not None:
        with writing(requested):
            requested.mkdir(parents=True, exist_ok=True)
        require_writable(requested)
        return requested
    stem = Path("runs").absolute() / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path(f"{stem}-{n}") if n > 1 else stem for n in itertools.count(1))
    with writing(stem):
        stem.parent.mkdir(exist_ok=True)
        return next(filter(_made_anew, candidates))


def require_writable(folder: Path) -> None:
    """Find a read-only folder now, and not when the work is done."""
    with writing(folder):
        tempfile.TemporaryFile(dir=folder).close()


def _made_anew(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system frees it however this process ends."""
    require_writable(folder)
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    with writing(folder / _LOCK):
        try:
            lock.acquire()
        except filelock.Timeout:
            remedy = "wait for it, or stop it"
            raise RunFolderError(f"{folder} is in use by another process; {remedy}") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk or a forbidden folder in one line."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some disk space" if full else "check the path and its permissions"
        raise RunFolderError(f"cannot write {path}: {error.strerror or error}; {remedy}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """``atomic.replacing``, with the errors of ``writing``."""
    with writing(path), atomic.replacing(path) as partial:
        yield partial


def digest(path: Path) -> str:
    """A file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_config(folder: Path, data: Mapping[str, Any]) -> None:
    """Save the config without the keys that tie it to this folder, so that a run can be moved."""
    kept = {key: value for key, value in data.items() if key not in ("output_dir", "resume")}
    with replacing(folder / CONFIG) as partial:
        text = OmegaConf.to_yaml({"format_version": FORMAT_VERSION, **kept})
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    """Save ``data`` as strict JSON."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(strict_json(data), indent=2) + "\n", encoding="utf-8")


def strict_json(value: Any) -> Any:
    """``value`` in JSON's own types, with null for the NaN and inf that JSON lacks."""
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if hasattr(value, "tolist"):
        return strict_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
