"""``load_config``: config groups composed by Hydra, or a saved run's config, then the overrides."""

import contextlib
import copy
import dataclasses
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from safetrain.errors import ConfigError
from safetrain.precision.policy import dtype_name
from safetrain.training import run_folder
from safetrain.training.config import overrides as override_grammar
from safetrain.training.config import references
from safetrain.training.config.conversion import (
    default_keys,
    from_data,
    suggestion,
    takes_text,
    to_data,
)
from safetrain.training.config.files import Catalogue, is_yaml_path, read_yaml
from safetrain.training.config.origin import Origin, origin_of
from safetrain.training.config.schema import Config, OptimizerConfig
from safetrain.training.config.untrusted import lies_in

# Sections that a bare name can stand for, as in ``precision: bf16``, and the key that it sets.
_SHORTHANDS = {"precision": "dtype", "optimizer": "name", "scheduler": "name"}
_SECTIONS = ("trainer", *_SHORTHANDS)
# Typed with a place inside a run folder, these vouch for its code as ``trust_code=true`` does.
_CODE_FOLDERS = ("trainer_path", "model.folder")
_Schema = TypeVar("_Schema", bound=Config)
_Folder = str | os.PathLike[str]


def load_config(*overrides: str, config_dir: _Folder | Iterable[_Folder] = ()) -> DictConfig:
    """The settings that ``overrides`` ask for, written as on the command line.

    ``config_dir`` adds folders of config groups, such as ``recipe/``. A Trainer checks the result
    against its own keys and fills in the defaults; ``trainer.config`` is the complete config.
    """
    given = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir
    folders = [Path(folder).expanduser() for folder in given]
    catalogue = Catalogue(folders)
    values, spellings = override_grammar.parse(overrides), override_grammar.spellings(overrides)
    values |= {key: text for key, (_, text) in spellings.items() if takes_text(Config, key)}
    recipe, trusts_code = _recipe_name(values), _take_trust(values)
    choices = _take_choices(values, catalogue)
    with _one_line_errors():
        if values.get("resume") or values.get("checkpoint"):
            run, config = _saved_config(values, recipe)
            direct = [group for group in choices if group != "recipe"]
        else:
            config = _compose(catalogue, _own_choices(values, catalogue) | choices, recipe)
            run = _run_of_recipe(catalogue, choices.get("recipe"))
            # precision=bf16 on the command line also beats a dtype that the recipe spells out.
            direct = [group for group in choices if group in _SHORTHANDS]
        for group in direct:
            config.merge_with(catalogue.settings(group, choices[group]))
        _forget_other_monitors_mode(config, values)
        for key, value in values.items():
            _assign(config, key, value, catalogue)
        data = _plain_data(config)
    from_data(Config, {name: data[name] for name in _SECTIONS if name in data})
    typed = [Path(str(values[key])).expanduser() for key in _CODE_FOLDERS if values.get(key)]
    trusts_code |= any(run and lies_in(path, run) for path in (*typed, *folders))
    Origin(spellings, frozenset(values), untrusted=None if trusts_code else run).attach(config)
    return config


def checked_config(schema: type[_Schema], config: Config | Mapping[str, Any]) -> _Schema:
    """Any form of config as an instance of ``schema``, its paths and text as they were typed."""
    origin = origin_of(config)
    defaults = {k: v for k, v in default_keys(schema).items() if "${oc.env:" in str(v)}
    if isinstance(config, DictConfig) or defaults:
        config = copy.deepcopy(
            config if isinstance(config, DictConfig) else DictConfig(to_data(config))
        )
        with _one_line_errors(), read_write(config), open_dict(config):
            for key, value in defaults.items():
                if OmegaConf.select(config, key, default=...) is ...:
                    OmegaConf.update(config, key, value)
            for key, (value, text) in origin.spellings.items():
                # The caller may have set another value since.
                if takes_text(schema, key) and repr(OmegaConf.select(config, key)) == repr(value):
                    OmegaConf.update(config, key, text)
    data = _plain_data(config)
    checked = from_data(schema, data)
    _protect_typed(checked, _typed_optimizer_keys(data, origin), origin)
    if isinstance(config, DictConfig):
        found = origin.from_environment | references.find(config, checked)
        origin = dataclasses.replace(origin, from_environment=found)
    origin.attach(checked)
    return checked


def _typed_optimizer_keys(data: Mapping[str, Any], origin: Origin) -> set[str]:
    """Where every key is spelt out, as in a dataclass or a run's config, those that differ."""
    given, usual = data.get("optimizer") or {}, to_data(OptimizerConfig())
    values = {key: value for key, value in given.items() if value is not None}
    values |= given.get("kwargs") or {}
    if not given.keys() >= {"_target_", "kwargs", *OptimizerConfig.OPTIONAL}:
        return set(values)
    return {k for k in values if values[k] != usual.get(k) or f"optimizer.{k}" in origin.typed}


def _protect_typed(config: Config, typed: set[str], origin: Origin) -> None:
    """Turn off what would override a typed value. A run saves that, and so a resume follows it."""
    if config.resume is not None:
        return
    if "eps" in typed and config.precision.adam_eps == "auto":
        config.precision = dataclasses.replace(config.precision, adam_eps=None)
    if typed & {"betas", "momentum"}:
        config.scheduler.cycle_momentum &= "scheduler.cycle_momentum" in origin.typed


def _plain_data(config: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Any form of config as nested dicts, with ``${...}`` references resolved."""
    if not isinstance(config, DictConfig):
        return to_data(config)
    with _one_line_errors():
        return to_data(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _recipe_name(values: Mapping[str, Any]) -> str | None:
    return None if values.get("recipe") is None else Path(str(values["recipe"])).stem


def _take_trust(values: dict[str, Any]) -> bool:
    """``trust_code`` is no key of the config, so that no file can set it."""
    trust = values.pop("trust_code", False)
    if not isinstance(trust, bool):
        raise ConfigError(f"trust_code is {trust!r}; it must be true or false")
    return trust


def _run_of_recipe(catalogue: Catalogue, recipe: str | None) -> Path | None:
    """The run folder whose ``config.yaml`` is the recipe, if it is one's."""
    path = catalogue.files.get(f"recipe/{recipe}")
    if path is None or path.name != run_folder.CONFIG:
        return None
    outputs = (run_folder.METRICS, run_folder.WEIGHTS, run_folder.CHECKPOINTS)
    is_run = "format_version" in read_yaml(path) or any(path.with_name(n).exists() for n in outputs)
    return path.absolute().parent if is_run else None


def _take_choices(values: dict[str, Any], catalogue: Catalogue) -> dict[str, str]:
    """Move the overrides that choose a file of a group out of ``values``."""
    choices = {}
    for group, value in list(values.items()):
        if value is None or isinstance(value, dict | list):
            continue
        option, options = str(value), catalogue.options(group)
        if group == "precision":
            option = option if option in options else dtype_name(option)
        elif group == "recipe" and is_yaml_path(option):
            option = catalogue.add_recipe_file(Path(option).expanduser())
        elif option not in options:
            if group in ("recipe", "preset"):
                raise ConfigError(f"there is no {group} {option!r}; {suggestion(option, options)}")
            continue
        choices[group] = option
        del values[group]
    return choices


def _own_choices(values: Mapping[str, Any], catalogue: Catalogue) -> dict[str, str]:
    """``GROUP._target_=`` chooses ``GROUP/own.yaml``, so no built-in class's settings apply."""
    targets = (key for key, value in values.items() if key.endswith("._target_") and value)
    groups = (key.removesuffix("._target_") for key in targets)
    return {group: "own" for group in groups if "own" in catalogue.options(group)}


def _forget_other_monitors_mode(config: DictConfig, values: Mapping[str, Any]) -> None:
    """A file's ``monitor_mode`` is for the file's monitor, and not for one that is typed."""
    if "trainer.monitor" in values and OmegaConf.select(config, "trainer.monitor_mode"):
        names = (values["trainer.monitor"], OmegaConf.select(config, "trainer.monitor"))
        if len({str(name or "loss").lower() for name in names}) > 1:
            config.trainer.monitor_mode = "auto"


def _assign(config: DictConfig, key: str, value: Any, catalogue: Catalogue) -> None:
    if key in _SHORTHANDS and isinstance(value, str):
        key = f"{key}.{_SHORTHANDS[key]}"
    options = catalogue.options(key)
    if options and isinstance(value, str) and isinstance(config.get(key), DictConfig):
        raise ConfigError(f"there is no {key} {value!r}; {suggestion(value, options)}")
    OmegaConf.update(config, key, value)


def _saved_config(values: dict[str, Any], recipe: str | None) -> tuple[Path | None, DictConfig]:
    """The run folder that ``resume=`` or ``checkpoint=`` names, and its config."""
    key = "resume" if values.get("resume") else "checkpoint"
    for other in {"resume": ["checkpoint"], "checkpoint": ["weights"]}[key]:
        if values.get(other):
            raise ConfigError(f"{key}= and {other}= both say where the weights are; give one")
    folder = run_folder.locate(Path(str(values[key])).expanduser(), key)
    config = _tidy(read_yaml(folder / run_folder.CONFIG), folder / run_folder.CONFIG)
    if recipe not in (None, config.get("recipe")):
        raise ConfigError(f"recipe is {recipe}, but {folder} was run with {config.get('recipe')}")
    if key == "checkpoint":
        config.merge_with({"weights": None, "trainer": {"device": "auto"}})
    return folder, config


def _compose(catalogue: Catalogue, choices: Mapping[str, str], recipe: str | None) -> DictConfig:
    if choices.keys() <= _SHORTHANDS.keys():  # The caller merges those, and Hydra is slow.
        return catalogue.own_settings("config")
    with tempfile.TemporaryDirectory() as folder, _own_hydra():
        catalogue.copy_to(Path(folder))
        with hydra.initialize_config_dir(folder, version_base="1.3"):
            try:
                config = _compose_choices([f"{group}='{name}'" for group, name in choices.items()])
            except (yaml.YAMLError, ValueError, OSError, HydraException) as error:
                for name, path in catalogue.files.items():
                    if f"{name}.yaml" in str(error) or f"'{name}'" in str(error):
                        read_yaml(path)  # Fails again, with the real file's name and line.
                raise ConfigError(f"cannot compose the config: {_first_line(error)}") from None
    for group, name in choices.items():
        read_yaml(catalogue.files[f"{group}/{name}"])  # Hydra lets some faults through.
    OmegaConf.set_struct(config, False)
    if recipe is not None:
        config.recipe = recipe
    return _tidy(config, f"the recipe {recipe}")


def _compose_choices(choices: list[str]) -> DictConfig:
    try:
        return hydra.compose("config", choices)
    except ConfigCompositionException as error:
        # Hydra wants a + before a group that the recipe's defaults list does not mention.
        unlisted = re.search(r"use \+(\S+?)=", str(error))
        prefix = f"{unlisted[1]}=" if unlisted else None
        if prefix is None or not any(choice.startswith(prefix) for choice in choices):
            raise
        return _compose_choices([f"+{c}" if c.startswith(prefix) else c for c in choices])


def _tidy(config: DictConfig, source: object) -> DictConfig:
    """Check a saved config's version, and spell out what a file may abbreviate."""
    run_folder.require_known_version(config.pop("format_version", 1), source)
    for section, key in _SHORTHANDS.items():
        if isinstance(config.get(section), str):
            config[section] = {key: config[section]}
    for dotted in [str(key) for key in config if "." in str(key)]:
        OmegaConf.update(config, dotted, config.pop(dotted))
    return config


def _value_for(key: Any, values: Mapping[Any, Any], default: Any) -> Any:
    """``${safetrain.for:KEY,{KEY: VALUE},DEFAULT}``: a value that depends on another setting."""
    return values.get(key, default)


OmegaConf.register_new_resolver("safetrain.for", _value_for, replace=True)


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Set aside the Hydra of an application that calls ``load_config`` from ``hydra.main``."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = outer


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        if unset := re.search(r"Environment variable '(.+?)' not found", str(error)):
            remedy = f"set it, or give {error.full_key}=VALUE"
            raise ConfigError(f"{error.full_key} needs the variable {unset[1]}; {remedy}") from None
        raise ConfigError(f"{error.full_key or 'config'}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
