"""Places, the patterns that name them, and the plan that says which of them run in fp32.

A place is one module's own code, without its children's, or the code outside every module.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from safetrain.compat.modules import children
from safetrain.errors import ConfigError
from safetrain.precision.tree import ROOT, ModelTree

LOSS = "_loss_"  # The place of code outside every module.
OWN = ":self"  # After a name: that module without its children.


def all_places(tree: ModelTree) -> list[str]:
    return [*tree.modules, LOSS]


def pattern_for(tree: ModelTree, place: str) -> str:
    """The ``fp32_modules`` entry that names this place and no other."""
    has_children = place in tree.modules and any(True for _ in tree.modules[place].children())
    return place + OWN if has_children else place


def resolve(tree: ModelTree, pattern: str) -> set[str]:
    """The places that an ``fp32_modules`` entry names."""
    glob = pattern.removesuffix(OWN) or ROOT
    places = {LOSS} if fnmatchcase(LOSS, glob) else set()
    exact = glob in tree.modules
    for name, module in tree.modules.items():
        classes = (base.__name__ for base in type(module).__mro__)
        if name == glob or (not exact and (fnmatchcase(name, glob) or glob in classes)):
            members = [module] if pattern.endswith(OWN) else module.modules()
            places.update(tree.names[id(each)] for each in members if id(each) in tree.names)
    return places


def require_matches(tree: ModelTree, patterns: Iterable[str], source: str) -> None:
    for pattern in patterns:
        if not resolve(tree, pattern):
            names = [
                *all_places(tree),
                *{type(module).__name__ for module in tree.modules.values()},
            ]
            close = difflib.get_close_matches(pattern, names, n=3) or names[:6]
            raise ConfigError(
                f"{source} has {pattern!r}, which matches no module name or class; "
                f"the model has, for example, {', '.join(close)}"
            )


@dataclass(frozen=True)
class Plan:
    """The places that run in fp32. All others run in 16 bits."""

    places: frozenset[str]
    # Their parameters' ids: a layer may be promoted whose parent calls F.linear for it.
    parameters: frozenset[int]
    boundaries: frozenset[str]  # The modules on whose call the scope may change.

    @classmethod
    def of(cls, tree: ModelTree, places: Iterable[str]) -> Plan:
        places = frozenset(places)
        promoted = {name: module for name, module in tree.modules.items() if name in places}
        parameters = _parameter_ids(promoted.values())
        if promoted:  # A tied weight is promoted only when all of its owners are.
            others = (module for name, module in tree.modules.items() if name not in promoted)
            parameters -= _parameter_ids(others)
        # Whatever an fp32 place calls has to return to 16 bits.
        calls_out = LOSS in places or any(map(children, promoted.values()))
        return cls(places, parameters, frozenset(tree.modules if calls_out else promoted))


def _parameter_ids(modules: Iterable[nn.Module]) -> frozenset[int]:
    return frozenset(id(each) for module in modules for each in module.parameters(recurse=False))
