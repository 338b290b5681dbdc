"""Which settings may differ between a checkpoint and the run that resumes it."""

import dataclasses
import fnmatch
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from safetrain.errors import ConfigError
from safetrain.training.config import references
from safetrain.training.config.conversion import to_data
from safetrain.training.config.origin import origin_of, shareable
from safetrain.training.config.schema import Config

_RESUMABLE = (
    *("trainer", "precision", "trainer_class", "trainer_path", "output_dir", "resume"),
    *("model_part", "export_onnx"),
)
_ABSENT = object()

logger = logging.getLogger("safetrain")


def saved_settings(config: Config) -> dict[str, Any]:
    """What a checkpoint keeps of the config, to compare with that of a resume."""
    found = references.in_force(to_data(config), origin_of(config).from_environment)
    values = _by_key(config)
    hidden = [key for key in values if any(_holds(key, place) for place in found)]
    return {
        "config": {key: value for key, value in shareable(config).items() if key not in _RESUMABLE},
        "checksums": {key: references.checksum(values[key]) for key in hidden},
    }


def require_compatible(run: Mapping[str, Any], config: Config, resumable: Sequence[str]) -> None:
    """Refuse a change that would make the rest of the run a different run."""
    saved, shown, checksums = run["config"], shareable(config), run.get("checksums", {})
    # A checkpoint from before these keys had one of the named optimizers.
    saved = {**saved, "optimizer": {"_target_": None, "kwargs": {}, **saved["optimizer"]}}
    for key, now in _by_key(config).items():
        # A key that the checkpoint lacks is resumable, or was added by a later release.
        before, written = _select(saved, key), _select(shown, key)
        is_same = checksums[key] == references.checksum(now) if key in checksums else before == now
        if before is _ABSENT or is_same or any(fnmatch.fnmatchcase(key, p) for p in resumable):
            continue
        if key in checksums:
            change = f"{key} was saved as {before!r}, which had another value then"
            if _is_renewable(config, key, now, before == written):  # As a token is.
                logger.warning(f"{change}; the run goes on with the present one")
                continue
        else:
            change = f"{key} is {written!r}, but the run was saved with {before!r}"
        raise ConfigError(
            f"{change}, and a resume cannot change it; to build on this run, start a new one with "
            "weights=FILE"
        )


def _by_key(section: Any, prefix: str = "") -> dict[str, Any]:
    """The settings as data, by dotted key. A list or a dict is one setting."""
    values: dict[str, Any] = {}
    for name in (field.name for field in dataclasses.fields(section) if field.init):
        value = getattr(section, name)
        nested = dataclasses.is_dataclass(value)
        values |= _by_key(value, f"{prefix}{name}.") if nested else {prefix + name: to_data(value)}
    return values


def _select(data: Any, key: str) -> Any:
    """The setting ``key``, or what stands in the place of its whole section."""
    for name in key.split("."):
        data = data.get(name, _ABSENT) if isinstance(data, Mapping) else data
    return data


def _holds(key: str, place: references.Place) -> bool:
    return all(name == part for name, part in zip(key.split("."), place, strict=False))


def _is_renewable(config: Config, key: str, value: Any, same_references: bool) -> bool:
    """Whether only text has changed: the setting itself, or references in a list or a dict."""
    found = origin_of(config).from_environment
    parts = (found[place].value for place in found if _holds(key, place))
    return isinstance(value, str) or (same_references and all(isinstance(p, str) for p in parts))
