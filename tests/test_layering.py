"""Imports point down the list of layers, and private torch APIs stay in one module."""

import ast
import re
from pathlib import Path

import pytest

import safetrain

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"atomic", "errors", "html"},
    {"precision", "optim"},
    {"guard"},
    {"mixed_precision", "inference"},
    {"training", "integrations", "report"},
    {"__main__", "__init__"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def sources(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    return [pytest.param(file, id=str(file.relative_to(ROOT))) for file in files]


def imports(file):
    """Every absolute import, as a list of the parts of its dotted name."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", sources("safetrain"))
def test_a_module_imports_nothing_from_above(file):
    own = DEPTH[file.relative_to(ROOT / "safetrain").parts[0].removesuffix(".py")]
    used = {parts[1] for parts in imports(file) if parts[0] == "safetrain" and parts[1:]}
    assert {name for name in used if DEPTH.get(name, len(LAYERS)) > own} == set()


@pytest.mark.parametrize("file", sources("recipes"))
def test_a_recipe_uses_public_names_and_no_casts(file):
    used = {parts[1] for parts in imports(file) if parts[0] == "safetrain" and parts[1:]}
    assert used <= {*safetrain.__all__, "errors"}
    assert not re.search(r"\.half\(\)|torch\.autocast|torch\.b?float16", file.read_text())


@pytest.mark.parametrize("file", sources("safetrain") + sources("recipes"))
def test_private_torch_names_stay_in_one_module(file):
    private = re.findall(r"\btorch(?:\.\w+)*\._[A-Za-z]\w*", file.read_text())
    assert bool(private) == (file.name == "torch_private.py")
