"""The public names, signatures and config keys of the safetrain that is imported, as plain data."""

import importlib
import inspect

import safetrain
from safetrain.training.config.classes import import_class
from safetrain.training.config.conversion import flatten, to_data


def find(name):
    """The object with a dotted name such as ``safetrain.Trainer.fit``."""
    found, *parts = name.split(".")
    found = importlib.import_module(found)
    for part in parts:
        if inspect.ismodule(found) and not hasattr(found, part):
            importlib.import_module(f"{found.__name__}.{part}")
        found = getattr(found, part)
    return found


def parameters(member):
    """Each parameter's name, kind and default. None for what is not called."""
    if not callable(member) or (inspect.isclass(member) and issubclass(member, Exception)):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(member).parameters.values()
    ]


def settings(command):
    """Every key of the complete config that a command line gives."""
    loaded = safetrain.load_config(*command.split())
    name = loaded.get("trainer_class", "safetrain.Trainer")
    return flatten(to_data(import_class("", name, safetrain.Trainer)(loaded).config))
