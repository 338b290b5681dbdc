"""``key=value`` arguments in Hydra's grammar, and their sweeps."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from safetrain.errors import ConfigError

# Hydra's + and ++ are accepted and change nothing: the schema decides which keys exist.
_ARGUMENT = re.compile(r"\+{0,2}(?P<key>\w[\w./-]*)=(?P<text>.*)", re.DOTALL)
# Names that Hydra would read as numbers, and so respell: 007 and 20240105_1200, but not 10_000.
_NAME_OF_DIGITS = re.compile(r"0\d+|(?![1-9]\d{0,2}(_\d{3})+$)\d+(_\d+)+")
# Choices with no quotes, brackets or escapes, so that every comma separates two.
_PLAIN_LIST = re.compile(r"[^'\"()\[\]{}\\]*")


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """The values by dotted key. The last of a repeated key wins."""
    return dict(map(_key_and_value, arguments))


def spellings(arguments: Sequence[str]) -> dict[str, tuple[int | float, str]]:
    """Each value that reads as a number or a boolean, with its text: ``1e-4`` may be a folder."""
    texts, values = dict(map(_split, arguments)), parse(arguments).items()
    return {key: (value, texts[key]) for key, value in values if isinstance(value, int | float)}


def sweep(arguments: Sequence[str]) -> list[list[str]]:
    """One list of arguments for each combination of ``key=a,b`` and ``key=range(...)``."""
    return [list(job) for job in itertools.product(*map(_alternatives, arguments))]


def _alternatives(argument: str) -> list[str]:
    key, text = _split(argument)
    parsed = _parse_value(text)
    if parsed is None or not parsed.is_sweep_override():
        return [argument]
    if not parsed.is_discrete_sweep():
        raise ConfigError(f"{argument} cannot be listed; sweep with a,b,c or range(start,stop)")
    # Hydra's own list has the numbers respelt.
    choices = text.split(",") if _PLAIN_LIST.fullmatch(text) else parsed.sweep_string_iterator()
    return [f"{key}={choice.strip()}" for choice in choices]


def _key_and_value(argument: str) -> tuple[str, Any]:
    key, text = _split(argument)
    parsed = _parse_value(text)
    if parsed is None and text.startswith(("[", "{")):
        raise ConfigError(f"cannot read {argument}; close the brackets, and quote unusual items")
    # Hydra's grammar has no accents or parentheses, and file names do.
    if parsed is None or _NAME_OF_DIGITS.fullmatch(text):
        return key, text
    if parsed.is_sweep_override():
        remedy = f"add -m to run each, or write \"{key}='{text}'\" if it is one value"
        raise ConfigError(f"{argument} lists several values; {remedy}")
    return key, parsed.value()


def _split(argument: str) -> tuple[str, str]:
    match = _ARGUMENT.fullmatch(argument)
    if match is None:
        raise ConfigError(f"cannot read {argument!r}; write a setting as key=value, with no spaces")
    return match["key"], match["text"]


def _parse_value(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None
