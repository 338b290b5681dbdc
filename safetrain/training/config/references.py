"""Settings that come from the environment. They may be secret, so files hold the reference."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from safetrain.training.config.conversion import to_data

# The names and indices that lead to a setting.
Place = tuple[Any, ...]
# No password is shorter, and a shorter value such as "fp16" turns up in other settings by chance.
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Reference:
    text: str
    value: Any


def find(config: DictConfig, checked: Any) -> dict[Place, Reference]:
    """Each ``${...}`` that reads a variable, however indirectly, by its place in ``checked``."""
    found, data = {}, to_data(checked)
    variables: dict[str, str] = {}
    for place, text in _leaves(OmegaConf.to_container(config)):
        if isinstance(text, str) and "${" in text and (read := _variables_read(config, place)):
            variables |= read
            # The arguments of a ``_target_`` move under its section's ``kwargs``.
            moved = [(*place[:n], "kwargs", *place[n:]) for n in range(1, len(place))]
            for candidate in (place, *moved):
                with contextlib.suppress(LookupError, TypeError):
                    found[candidate] = Reference(text, _at(data, candidate))
    return _derived(data, OmegaConf.to_container(config, resolve=True), variables) | found


def _derived(data: Any, given: Any, variables: Mapping[str, str]) -> dict[Place, Reference]:
    """The settings into which a ``__post_init__`` has copied a variable's text."""
    names = {value: name for name, value in variables.items() if len(value) >= _SHORTEST_SECRET}
    if not names:
        return {}
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    as_given = {value for _, value in _leaves(given) if isinstance(value, str)} - names.keys()
    return {
        place: Reference(pattern.sub(lambda m: f"${{oc.env:{names[m[0]]}}}", value), value)
        for place, value in _leaves(data)
        if isinstance(value, str) and value not in as_given and pattern.search(value)
    }


def in_force(data: Mapping[str, Any], found: Mapping[Place, Reference]) -> dict[Place, Reference]:
    """Those of ``found`` whose settings are in ``data``, and have not been assigned since."""
    current = {}
    for place, reference in found.items():
        with contextlib.suppress(LookupError, TypeError):
            if _at(data, place) == reference.value:
                current[place] = reference
    return current


def put_back(data: dict[str, Any], found: Mapping[Place, Reference]) -> dict[str, Any]:
    """``data``, changed to hold references in place of their values."""
    for place, reference in in_force(data, found).items():
        _at(data, place[:-1])[place[-1]] = reference.text
    return data


def checksum(value: Any) -> int:
    """Enough bits to notice that a value has changed, and too few to find a token from."""
    return zlib.crc32(ascii(value).encode()) % 2**16


def _at(data: Any, place: Place) -> Any:
    for key in place:
        data = data[key]
    return data


def _leaves(data: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _leaves(item, (*place, key))
    else:
        yield place, data


def _variables_read(config: DictConfig, place: Place) -> dict[str, str]:
    read = {}

    def noting(name: str, *default: Any) -> Any:
        read[name] = os.environ.get(name, "")
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", noting, replace=True)
    try:
        if OmegaConf.is_config(value := _at(config, place)):
            OmegaConf.to_container(value, resolve=True)
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    return read
