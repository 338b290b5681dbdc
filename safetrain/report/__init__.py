"""``report.html``: one self-contained page about a run, made from its folder's files alone."""

from os import PathLike
from pathlib import Path

from safetrain import atomic
from safetrain.errors import ConfigError, RunFolderError
from safetrain.report.records import read_run

__all__ = ["write_report"]


def write_report(run_dir: str | PathLike[str]) -> Path:
    """Write ``report.html`` in a run folder, finished or not, and return its path."""
    from safetrain.report.sections import document  # matplotlib takes a second to import.

    folder = Path(run_dir)
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder; give the folder of a run")
    path = folder / "report.html"
    try:
        with atomic.replacing(path) as partial:
            partial.write_text(document(read_run(folder)), encoding="utf-8", errors="replace")
    except OSError as error:
        reason = error.strerror or error
        raise RunFolderError(
            f"cannot write {path}: {reason}; check its permissions and disk"
        ) from None
    return path
