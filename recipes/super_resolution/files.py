"""Writing a task's result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetrain.errors import ConfigError


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, so that half a file never has the final one."""
    partial = path.with_name(f".{path.name}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)
