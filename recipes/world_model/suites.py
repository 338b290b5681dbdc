"""The benchmarks that have presets. Their packages are the user's own to install."""

import importlib
import logging
import os
import sys

import gymnasium as gym

from safetrain.errors import ConfigError

from .wrappers import one_line

# By the namespace of an id: the modules that it needs, and what pip calls them.
SUITES = {
    "ALE": (("ale_py",), "ale-py"),
    "dm_control": (("dm_control", "shimmy"), "dm_control shimmy"),
    "crafter": (("crafter",), "crafter"),
}

for _name, _reward in (("Reward", True), ("NoReward", False)):
    gym.register(
        f"crafter/{_name}-v1",
        f"{__package__}.crafter_env:Crafter",
        max_episode_steps=10_000,
        kwargs={"reward": _reward},
    )


def import_suite(env_id: str) -> None:
    """Import the packages of the suite that ``env_id`` belongs to, which registers its ids."""
    modules, packages = SUITES.get(env_id.partition("/")[0], ((), ""))
    if "dm_control" in modules:
        _prepare_for_dm_control()
    try:
        for module in modules:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"env.id={env_id} needs `pip install {packages}`: {error}") from error
    except Exception as error:  # As when MuJoCo finds no library to draw with.
        raise ConfigError(f"env.id={env_id} cannot import {module}: {one_line(error)}") from error


def _prepare_for_dm_control() -> None:
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Its own first choice needs a display.
    # It gives a root logger that has no handler one that would print the run's lines again.
    others = logging.StreamHandler()
    others.addFilter(lambda record: not record.name.startswith("safetrain"))
    logging.basicConfig(handlers=[others])
