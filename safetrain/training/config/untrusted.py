"""A run folder may be a stranger's, so the code that lies in it is not imported unasked.

Many settings name code, and a name can reach into the folder from the working folder or any other.
So the names are not judged: each import is, by the file that it would run.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from safetrain.errors import ConfigError


def lies_in(path: str | os.PathLike[str], folder: Path) -> bool:
    """Whether ``path``, or any folder on the way to it, is in ``folder`` or links into it."""
    absolute, inside = Path(path).absolute(), os.path.realpath(folder)
    if ".." in absolute.parts:
        absolute = Path(os.path.realpath(absolute))
    ways = (absolute, *absolute.parents)
    return any(Path(os.path.realpath(way)).is_relative_to(inside) for way in ways)


class _Refusal:
    """An entry of ``sys.meta_path`` that only stops what would be found in ``folder``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.error: ConfigError | None = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and lies_in(spec.origin, self.folder):
            self.error = ConfigError(
                f"{spec.origin} is code inside the run folder, so it was not imported; if you "
                "trust it, add trust_code=true"
            )
            raise self.error


@contextlib.contextmanager
def no_code_from(folder: Path | None, trainer_class: type) -> Iterator[None]:
    """Refuse imports from ``folder``, unless the program that was started lies there itself."""
    modules = (sys.modules.get(name) for name in (__name__, "__main__", trainer_class.__module__))
    running = [sys.prefix, *filter(None, (getattr(each, "__file__", None) for each in modules))]
    if folder is None or any(lies_in(path, folder) for path in running):
        yield
        return
    refusal, searched = _Refusal(folder), list(sys.path)
    sys.meta_path.insert(0, refusal)
    try:
        yield
    except Exception:
        if refusal.error is None:
            raise
        raise refusal.error from None  # Whoever imported it may have wrapped the error.
    finally:
        sys.meta_path.remove(refusal)
        sys.path[:] = [each for each in sys.path if each in searched or not lies_in(each, folder)]
