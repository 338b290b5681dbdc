"""The wheel against the tree, and the ``safetrain`` command that it installs."""

import configparser
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INSTALLED_AS = {
    "safetrain": "safetrain",
    "configs": "safetrain/configs",
    "recipes": "safetrain/recipes",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since setuptools leaves files behind, and reuses stale ones."""
    source = tmp_path_factory.mktemp("source")
    for folder in INSTALLED_AS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_exactly_the_files_of_the_tree(wheel):
    expected = {
        f"{target}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, target in INSTALLED_AS.items()
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_installed_command_finds_its_recipes_from_any_folder(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    entry_points = configparser.ConfigParser()
    entry_points.read(next(tmp_path.glob("site/*.dist-info/entry_points.txt")))
    module, function = entry_points["console_scripts"]["safetrain"].split(":")
    command = f"import sys, {module} as m; print(m.__file__); sys.exit(m.{function}())"
    result = subprocess.run(
        [sys.executable, "-c", command, "recipe=edsr", "model=edsr_baseline", "--show-config"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert "blocks: 16" in result.stdout
