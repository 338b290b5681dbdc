"""Imports point down the list of layers and never in a circle, and private torch names stay put."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import safetrain

ROOT = Path(__file__).parents[1]
CORE = [
    {"errors"},
    {"compat"},
    {"runtime"},
    {"emulation"},
    {"compact"},
    {"precision"},
    {"scaling"},
    {"guard", "optim"},
    {"wrapping", "capture"},
    {"mixed_precision"},
]
LAYERS = [
    *CORE,
    {"atomic", "html", "plain_state"},
    {"state_dicts"},
    {"inference", "integrations", "report"},
    {"training", "run"},
    {"__main__", "__init__"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FILES = {
    ".".join(file.relative_to(base).with_suffix("").parts): file
    for base, folder in ((ROOT, "safetrain"), (ROOT, "recipes"))
    for file in sorted((base / folder).rglob("*.py"))
}
PACKAGE = [name for name in FILES if name.startswith("safetrain.")]
RECIPES = [name for name in FILES if name.startswith("recipes.")]


def imports(name):
    """Every import, those inside functions too, as a list of the parts of its dotted name."""
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = name.split(".")[: -node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*start, *module, alias.name] for alias in node.names)


def parts_used(name):
    return {parts[1] for parts in imports(name) if parts[0] == "safetrain" and parts[1:]}


def files_used(name):
    """A name from a package itself is not counted: importing any of its files runs that first."""
    for parts in imports(name):
        yield from FILES.keys() & {".".join(parts), ".".join(parts[:-1])}


@pytest.mark.parametrize("name", PACKAGE)
def test_a_module_imports_only_from_below(name):
    own = name.split(".")[1]
    above = {each for each in parts_used(name) if DEPTH.get(each, len(LAYERS)) >= DEPTH[own]}
    assert above <= {own} or own == "__init__"


def test_no_files_import_each_other():
    graph = {name: set(files_used(name)) for name in FILES}
    assert "safetrain.guard.verdict" in graph["safetrain.guard.guard"]
    assert "recipes.world_model.rssm" in graph["recipes.world_model.world_model"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("name", [n for n in PACKAGE if n.split(".")[1] in {"run"}.union(*CORE)])
def test_the_precision_core_needs_only_torch(name):
    assert {parts[0] for parts in imports(name)} <= {*sys.stdlib_module_names, "torch", "safetrain"}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_uses_public_names_and_no_casts(name):
    assert parts_used(name) <= {*safetrain.__all__, "errors"}
    assert not re.search(r"\.half\(\)|torch\.autocast|torch\.b?float16", FILES[name].read_text())


@pytest.mark.parametrize("name", [name for name in FILES if ".compat." not in name])
def test_private_torch_names_stay_in_compat(name):
    assert re.findall(r"\btorch(?:\.\w+)*\._[A-Za-z]\w*", FILES[name].read_text()) == []
