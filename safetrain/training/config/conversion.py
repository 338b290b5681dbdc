"""Plain config data to typed dataclasses and back, with errors that name the key.

OmegaConf's structured configs would do part of this, but they take neither ``Literal`` nor frozen
dataclasses, and let ``+section.typo=1`` through.
"""

import contextlib
import dataclasses
import difflib
import enum
import os
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from safetrain.errors import ConfigError
from safetrain.precision.policy import LossScalePolicy, Policy

Section = TypeVar("Section")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path (in quotes, if it looks like a number)",
    types.NoneType: "null",
}


class _Mismatch(Exception):
    """A value is not of the annotated type."""


def from_data(
    schema: type[Section], data: Mapping[str, Any], prefix: str = "", base: Any = None
) -> Section:
    """An instance of the dataclass ``schema``: ``base``, or its defaults, changed by ``data``."""
    if hasattr(base, "spell_out"):  # A section that passes keys on to a ``_target_``.
        data = base.spell_out(data)
    fields = {field.name: field for field in _fields(schema)}
    hints = _hints(schema)
    values = {}
    for name, value in data.items():
        if name not in fields:
            raise _unknown_key(schema, prefix, str(name), value)
        default = _default(fields[name]) if base is None else getattr(base, name)
        values[name] = _field_value(hints[name], value, prefix + name, default)
    if base is not None:
        try:
            return dataclasses.replace(base, **values)
        except ConfigError as error:  # A policy names its keys as Python's keywords.
            is_policy = isinstance(base, Policy | LossScalePolicy)
            raise ConfigError(f"precision.{error}") if is_policy else error from None
    for name, field in fields.items():
        if name in values or _default(field) is not dataclasses.MISSING:
            continue
        if not dataclasses.is_dataclass(hints[name]):
            raise ConfigError(f"{prefix}{name} has no default; set it with {prefix}{name}=VALUE")
        values[name] = from_data(hints[name], {}, f"{prefix}{name}.")
    return schema(**values)


def to_data(value: Any) -> Any:
    """The inverse of ``from_data``: dicts, lists and scalars that YAML and JSON can hold."""
    if dataclasses.is_dataclass(value):
        return {field.name: to_data(getattr(value, field.name)) for field in _fields(value)}
    if isinstance(value, Mapping):
        return {key: to_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    return str(value) if isinstance(value, Path) else value


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested data by dotted key."""
    flat = {}
    for name, value in data.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value})
    return flat


def default_keys(schema: Any, prefix: str = "") -> dict[str, Any]:
    """Every dotted key of ``schema`` with its default, which is null where it has none."""
    defaults = {field.name: _default(field) for field in _fields(schema)}
    known = {key: None if item is dataclasses.MISSING else item for key, item in defaults.items()}
    return flatten(to_data(known), prefix)


def takes_text(hint: Any, key: str) -> bool:
    """Whether the dotted ``key`` of the schema ``hint`` holds only paths or text."""
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType, list, tuple, Sequence):
        members = [each for each in arguments if each not in (types.NoneType, ...)]
        return bool(members) and all(takes_text(member, key) for member in members)
    name, _, rest = key.partition(".")
    if name and dataclasses.is_dataclass(kind):
        return takes_text(_hints(hint).get(name), rest)
    if name and kind in (dict, Mapping) and arguments:
        return takes_text(arguments[1], rest)
    return not key and kind in (Path, str)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about the misspelt ``word``."""
    choices = list(choices)
    guesses = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {guesses[0]}?" if guesses else f"choose from {', '.join(choices)}"


def _fields(schema: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(schema) if field.init]


def _hints(schema: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(schema)
    except NameError as error:
        remedy = "define the types that it names at module level"
        raise ConfigError(f"cannot read {schema.__name__}'s fields: {error}; {remedy}") from None


def _default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _unknown_key(schema: type, prefix: str, name: str, value: Any) -> ConfigError:
    written = next(iter(flatten({name: value})))
    keys = list(default_keys(schema))
    # The right name in the wrong section, such as max_steps=10, is as common as a typing error.
    moved = [key for key in keys if key.endswith(f".{written}")]
    guesses = moved or difflib.get_close_matches(written, keys, n=1, cutoff=0.7)
    names = ", ".join(field.name for field in _fields(schema))
    hint = f"did you mean {prefix}{guesses[0]}?" if guesses else f"the keys here are {names}"
    return ConfigError(f"{prefix}{written} is not a setting; {hint}")


def _field_value(hint: Any, value: Any, key: str, default: Any) -> Any:
    try:
        return _convert(hint, value, key, default)
    except _Mismatch:
        shown = "empty" if value is None else repr(value)
        raise ConfigError(f"{key} is {shown}; it must be {_describe(hint)}") from None


def _convert(hint: Any, value: Any, key: str, default: Any = None) -> Any:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Any:
        return value
    if kind in (typing.Union, types.UnionType):
        return _convert_union(arguments, value, key, default)
    if choices := _choices(hint):
        return _look_up(choices, value)
    if dataclasses.is_dataclass(kind) and isinstance(value, Mapping | None):
        base = default if dataclasses.is_dataclass(default) else None
        return from_data(hint, value or {}, f"{key}.", base)
    if kind in (list, tuple, Sequence):
        return _convert_sequence(kind, arguments, value, key)
    if kind in (dict, Mapping) and isinstance(value, Mapping):
        item = arguments[1] if arguments else Any
        return {name: _field_value(item, value[name], f"{key}.{name}", None) for name in value}
    return _convert_scalar(kind, value)


def _convert_union(members: tuple[Any, ...], value: Any, key: str, default: Any) -> Any:
    if types.NoneType in members and value in (None, "None"):
        return None
    if type(value) in members and not isinstance(value, str):
        return value
    for member in members:
        with contextlib.suppress(_Mismatch):
            return _convert(member, value, key, default)
    raise _Mismatch


def _convert_sequence(kind: Any, arguments: tuple[Any, ...], value: Any, key: str) -> Any:
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    fixed = kind is tuple and arguments and arguments[-1] is not ...
    hints = arguments if fixed else (arguments[:1] or (Any,)) * len(items)
    if len(hints) != len(items):
        raise _Mismatch
    converted = [_convert(hint, item, key) for hint, item in zip(hints, items, strict=True)]
    return converted if kind is list else tuple(converted)


def _convert_scalar(kind: Any, value: Any) -> Any:
    if kind is bool:
        return _look_up({**_BOOLEANS, "1": True, "0": False}, value)
    if isinstance(value, bool) or not isinstance(value, int | float | str | Path):
        raise _Mismatch
    if kind is str:
        return str(value)
    # A number has lost its spelling: YAML reads 010 as 8.
    if kind is Path and isinstance(value, str | Path) and str(value).strip():
        return Path(os.path.abspath(os.path.expanduser(str(value))))
    if kind is int and isinstance(value, int):
        return value
    with contextlib.suppress(ValueError):
        number = float(str(value))
        if kind is float or (kind is int and number.is_integer()):
            return kind(number)
    raise _Mismatch


def _choices(hint: Any) -> dict[str, Any]:
    if typing.get_origin(hint) is Literal:
        return {str(choice).lower(): choice for choice in typing.get_args(hint)}
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return {member.name.lower(): member for member in hint}
    return {}


def _look_up(choices: Mapping[str, Any], value: Any) -> Any:
    name = str(to_data(value)).strip().lower()
    if name not in choices:
        raise _Mismatch
    return choices[name]


def _describe(hint: Any) -> str:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if choices := _choices(hint):
        return f"one of {', '.join(choices)}"
    if dataclasses.is_dataclass(kind):
        return f"a section with the keys {', '.join(field.name for field in _fields(kind))}"
    if kind in (list, tuple, Sequence):
        count = f" of {len(arguments)}" if len(arguments) > 1 and ... not in arguments else ""
        return f"a list{count}" + (f", each {_describe(arguments[0])}" if arguments else "")
    return "a mapping" if kind in (dict, Mapping) else _DESCRIPTIONS.get(kind, str(hint))
