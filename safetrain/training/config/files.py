"""YAML files as people save them, and the catalogue of config groups that they form."""

import importlib.resources
import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from safetrain.errors import ConfigError

_BUILT_IN = Path(str(importlib.resources.files("safetrain.configs")))
_SUFFIXES = (".yaml", ".yml")
_GLOBAL_GROUPS = ("recipe", "preset")
_GLOBAL_HEADER = "# @package _global_\n"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    """A file's text, whatever editor saved it: any line ending, a BOM, UTF-16 or Windows-1252."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    # Any reading that decodes will do, and the first in this order is right. The library's own
    # ranking rejects short files with many symbols, and takes some UTF-8 for Windows-1252.
    readings = from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    text = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if text is None:
        raise ConfigError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    # Text pasted from a web page has no-break spaces, which look like YAML's own.
    return re.sub(r"\r\n?", "\n", str(text)).replace("\N{NO-BREAK SPACE}", " ")


def read_yaml(path: Path) -> DictConfig:
    """The settings in one file. A fault is reported with the file's name and line."""
    try:
        settings = OmegaConf.load(io.StringIO(read_text(path)))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).replace("character '\\t'", "a tab (indent with spaces)")
        raise ConfigError(f"{path}{line} is not valid YAML: {problem}") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise ConfigError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from None
    if not isinstance(settings, DictConfig):
        raise ConfigError(f"{path} holds a list; a config file holds key: value lines")
    for key in settings:
        if "=" in str(key):
            raise ConfigError(f"{path} has {key!r}; in a file, write key: value")
    return settings


class Catalogue:
    """The built-in config files and the user's, by names such as ``model/edsr``."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self.files = {"config": _BUILT_IN / "config.yaml"}
        for folder in (_BUILT_IN, *folders):
            if not folder.is_dir():
                raise ConfigError(f"the config folder {folder} does not exist")
            for path in sorted(folder.glob("[!.]*/[!.]*")):
                if path.suffix.lower() in _SUFFIXES:
                    self._add(f"{path.parent.name}/{path.stem}", path)

    def _add(self, name: str, path: Path) -> None:
        # Hydra would take the first of the two without a word.
        if not self.files.setdefault(name, path).samefile(path):
            raise ConfigError(f"{path} has the same name as {self.files[name]}; rename it")

    def add_recipe_file(self, path: Path) -> str:
        """Enter a lone file as a recipe, and return its name in the group."""
        read_yaml(path)
        self.files["recipe/_file_"] = path
        return "_file_"

    def options(self, group: str) -> list[str]:
        """The names that ``group=NAME`` accepts."""
        prefix = f"{group}/"
        return [name.removeprefix(prefix) for name in self.files if name.startswith(prefix)]

    def describe(self, name: str) -> str:
        """A file's first comment."""
        match = re.search(r"^# *(?!@)(\w.*)", read_text(self.files[name]), re.MULTILINE)
        return match[1] if match else ""

    def own_settings(self, name: str) -> DictConfig:
        """One file's settings, without those that its defaults list would bring in."""
        settings = read_yaml(self.files[name])
        settings.pop("defaults", None)
        return settings

    def settings(self, group: str, option: str) -> Any:
        """One file's own settings, placed where they belong in the whole config."""
        name = f"{group}/{option}"
        settings = self.own_settings(name)
        return settings if self._text(name).startswith(_GLOBAL_HEADER) else {group: settings}

    def copy_to(self, folder: Path) -> None:
        """Write every file as clean UTF-8, since a BOM hides the package header from Hydra."""
        for name in self.files:
            target = folder / f"{name}.yaml"
            target.parent.mkdir(exist_ok=True)
            target.write_text(self._text(name), encoding="utf-8")

    def _text(self, name: str) -> str:
        text = read_text(self.files[name])
        return _GLOBAL_HEADER + text if name.startswith(_GLOBAL_GROUPS) else text


def is_yaml_path(text: str) -> bool:
    """Whether ``recipe=text`` names a file, as opposed to an entry of the catalogue."""
    return Path(text).suffix.lower() in _SUFFIXES
