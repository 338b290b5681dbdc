"""Classes that a config names, and the names under which a later process finds them again."""

import importlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from torch.optim import Optimizer

from safetrain.errors import ConfigError
from safetrain.training.config.schema import Config

Base = TypeVar("Base")


def import_class(key: str, name: str, base: type[Base], folders: Iterable[Path] = ()) -> type[Base]:
    """The subclass of ``base`` called ``module.Class``, installed or in ``folders`` or here."""
    module_name, _, class_name = name.replace(":", ".").rpartition(".")
    if not all(module_name.split(".")) or os.sep in name:
        raise ConfigError(f"{key} is {name!r}; it must be of the form module.Class")
    searched = [*(os.path.abspath(folder) for folder in folders), os.getcwd()]
    sys.path[:0] = [folder for folder in dict.fromkeys(searched) if folder not in sys.path]
    try:
        found = getattr(importlib.import_module(module_name), class_name, None)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, and its own import failed: its author needs the traceback.
        where = f"among the installed packages or in {', '.join(dict.fromkeys(searched))}"
        raise ConfigError(f"{key} is {name}, but there is no {module_name} {where}") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        package = "torch.optim" if base is Optimizer else "safetrain"
        raise ConfigError(f"{key} is {name}, which is not a subclass of {package}.{base.__name__}")
    return found


def import_address(cls: type) -> tuple[str | None, Path | None]:
    """The name that ``import_class`` finds ``cls`` by, and its folder unless it is installed."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file is None or "." in cls.__qualname__:
        return None, None
    path = Path(file).resolve()
    module = path.stem if cls.__module__ == "__main__" else cls.__module__
    installed = module.startswith("safetrain.") or path.is_relative_to(
        sysconfig.get_path("purelib")
    )
    depth = module.count(".") + (path.stem == "__init__")
    return f"{module}.{cls.__name__}", None if installed else path.parents[depth]


def record_class(config: Config, cls: type) -> None:
    """Name ``cls`` in its config, so that ``resume=RUN_DIR`` needs no other argument."""
    name, folder = import_address(cls)
    # Importing a script would run it again, unless the command line has vouched for it.
    unsafe = cls.__module__ == "__main__" and config.trainer_class != name
    config.trainer_class, config.trainer_path = (None, None) if unsafe else (name, folder)


def config_schema(trainer_class: type) -> type[Config]:
    """The dataclass that a Trainer subclass names in its ``config`` annotation."""
    owner = next(cls for cls in trainer_class.__mro__ if "config" in inspect.get_annotations(cls))
    schema = inspect.get_annotations(owner)["config"]
    if isinstance(schema, str):  # As under `from __future__ import annotations`.
        names = {**vars(sys.modules[owner.__module__]), **vars(owner)}
        first, *rest = schema.strip("'\"").split(".")
        schema = names.get(first)
        for name in rest:
            schema = getattr(schema, name, None)
    if not (isinstance(schema, type) and issubclass(schema, Config)):
        expected = "a module-level dataclass that extends safetrain.Config"
        raise ConfigError(f"{owner.__name__}.config must be annotated with {expected}")
    if "__dataclass_fields__" not in vars(schema):
        raise ConfigError(f"{schema.__name__} needs the @dataclass decorator")
    return schema
