"""``--help``, made from the config files and the config dataclasses themselves."""

import json
import textwrap

from safetrain.training.config.conversion import default_keys, flatten
from safetrain.training.config.files import Catalogue
from safetrain.training.config.origin import shareable
from safetrain.training.config.schema import Config

_WIDTH = 100
_USAGE = """\
usage: {program} {recipe}[GROUP=NAME ...] [KEY=VALUE ...]
       {program} resume=RUN_DIR
       {program} task=eval|predict|diagnose|export checkpoint=RUN_DIR [input=PATH]

options:
  -h, --help          this text; after recipe=NAME, with that recipe's keys and values
  -m, --multirun      run every combination of KEY=A,B
  --config-dir DIR    also read DIR/recipe/*.yaml, DIR/model/*.yaml and so on
  --show-config       print the complete config, and stop
  trust_code=true     import code that lies inside the run folder"""


def compose(
    program: str, catalogue: Catalogue, schema: type[Config], config: Config | None, recipes: bool
) -> str:
    """The text: the groups (``recipes`` and their own, if wanted), then every key."""
    usage = _USAGE.format(program=program, recipe="recipe=NAME " if recipes else "")
    found = dict.fromkeys(name.partition("/")[0] for name in catalogue.files if "/" in name)
    groups = ["recipe", *found] if recipes else ["precision", "optimizer"]
    keys = default_keys(schema) if config is None else flatten(shareable(config))
    return "\n\n".join([usage, *(_group(catalogue, g) for g in dict.fromkeys(groups)), _keys(keys)])


def _group(catalogue: Catalogue, group: str) -> str:
    lines = (
        f"  {option:<20}{catalogue.describe(f'{group}/{option}')}".rstrip()
        for option in catalogue.options(group)
    )
    return "\n".join([f"{group}=", *lines])


def _keys(values: dict[str, object]) -> str:
    sections: dict[str, list[str]] = {}
    for key, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        sections.setdefault(key.partition(".")[0] if "." in key else "", []).append(f"{key}={text}")
    wrapper = textwrap.TextWrapper(
        _WIDTH, "  ", "    ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(["keys:", *(wrapper.fill("  ".join(keys)) for keys in sections.values())])
