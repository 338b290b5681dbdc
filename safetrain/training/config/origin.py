"""What is known of a config besides its values. It travels with the config, from form to form."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetrain.training.config import references
from safetrain.training.config.conversion import to_data

_ATTRIBUTE = "_safetrain_origin"


@dataclass(frozen=True)
class Origin:
    # Numbers with the text that was typed. Only a Trainer knows which of its own keys are paths.
    spellings: dict[str, tuple[int | float, str]] = field(default_factory=dict)
    typed: frozenset[str] = frozenset()  # The keys on the command line.
    from_environment: dict[references.Place, references.Reference] = field(default_factory=dict)
    # The run folder that the config was read from, unless the command line vouches for its code.
    untrusted: Path | None = None

    def attach(self, config: object) -> None:
        vars(config)[_ATTRIBUTE] = self


def origin_of(config: object) -> Origin:
    return getattr(config, "__dict__", {}).get(_ATTRIBUTE, Origin())


def shareable(config: object) -> dict[str, Any]:
    """The config as data for a file or a logger, with no value of an environment variable."""
    return references.put_back(to_data(config), origin_of(config).from_environment)
