"""``env.wrappers``, and the suites that have presets."""

import importlib.util
import sys
import types

import gymnasium as gym
import numpy as np
import pytest

import safetrain
from safetrain.errors import ConfigError
from safetrain.recipes.world_model import suites
from safetrain.recipes.world_model.environment import Environment
from safetrain.recipes.world_model.trainer import DreamerTrainer
from tests.recipes.world_model.runs import SIX_STEPS, assert_same_run, interrupted_copy, run
from tests.recipes.world_model.samples import TINY_AGENT

ATARI_FRAMES = "safetrain.recipes.world_model.wrappers.AtariFrames"
PRESS = [0.0, 1.0]


def trainer_of(*overrides):
    return DreamerTrainer(safetrain.load_config("recipe=dreamer", *overrides))


def make(*overrides):
    settings = trainer_of("env.id=Flicker-v0", "env.action_repeat=2", *overrides).config.env
    return Environment(settings, image_size=16)


@pytest.mark.parametrize(
    ("overrides", "repeat"),
    [
        ("", 2),
        ("env.id=CartPole-v1", 2),
        ("env.id=Acrobot-v1", 1),
        ("env.id=package:ALE/Pong-v5", 1),
        ("env.id=Acrobot-v1 env.action_repeat=5", 5),
        ("preset=dreamer_pendulum", 2),
        ("preset=dreamer_pixels env.id=Acrobot-v1", 1),
    ],
)
def test_actions_are_repeated_only_where_that_was_tuned_or_typed(overrides, repeat):
    assert trainer_of(*overrides.split()).config.env.action_repeat == repeat


def test_wrappers_apply_in_order_and_the_score_stays_the_games_own():
    clip = "{_target_:ClipReward,max_reward:1}"
    negate = "{_target_:TransformReward,func:{_target_:numpy.negative,_partial_:true}}"
    for wrappers, reward in ((f"[{clip},{negate}]", -2), (f"[{negate},{clip}]", -10)):
        environment = make(f"env.wrappers={wrappers}")
        environment.step(PRESS)
        assert (environment.latest["reward"], environment.score) == (reward, 10)


def test_a_list_reaches_a_wrapper_as_the_shape_that_it_wants():
    environment = make("env.wrappers={_target_:ReshapeObservation,shape:[256]}")
    assert (environment.spaces.vector_size, environment.spaces.image_channels) == (256, 0)


def test_wrappers_see_rendered_frames_and_a_stack_of_them_is_an_image():
    stack = "env.wrappers=[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}]"
    environment = make("env.pixels=true", stack)
    environment.step(PRESS)
    assert environment.latest["image"].max((0, 1)).tolist() == [1, 1, 1, 2, 2, 2]


def test_a_wrappers_time_limit_takes_the_place_of_the_fallback():
    limit = "env.wrappers=[{_target_:TimeLimit,max_episode_steps:1500}]"
    environment = make(limit, "env.action_repeat=2000")
    environment.step(PRESS)
    assert environment.score == 5 * 1500


def test_a_wrapper_in_the_working_folder_trains_and_resumes(tmp_path, monkeypatch):
    (tmp_path / "own_wrappers.py").write_text(
        "import gymnasium as gym\n"
        "def sticky(env, chance):\n"
        "    return gym.wrappers.StickyAction(env, chance)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    wrappers = "env.wrappers=[{_target_:own_wrappers.sticky,chance:0.5}]"
    run(tmp_path / "run", *TINY_AGENT, *SIX_STEPS, wrappers, "precision=fp32")
    copy = interrupted_copy(tmp_path / "run")
    run(copy, f"resume={copy}")
    assert_same_run(tmp_path / "run", copy)


@pytest.mark.parametrize(
    ("wrapper", "warns"),
    [("NormalizeObservation", True), ("NormalizeReward", True), ("TimeAwareObservation", False)],
)
def test_a_wrapper_that_remembers_earlier_episodes_is_announced(caplog, wrapper, warns):
    trainer_of(f"env.wrappers=[{wrapper}]").build_model()
    assert ("is lost at a resume" in caplog.text) == warns


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        ("[ClipRewards]", "ClipRewards cannot be applied"),
        ("[nowhere.Wrapper]", "nowhere"),
        ("[{_target_:ClipReward,top:1}]", "top"),
        ("[ClipAction]", "ClipAction cannot be applied"),
        ("[{stack_size:4}]", "_target_"),
        ("[3]", "_target_"),
        ("[builtins.repr]", "gave str, not an environment"),
    ],
)
def test_an_unusable_wrapper_is_explained(wrappers, message):
    with pytest.raises(ConfigError, match=f"env.wrappers.*{message}"):
        make(f"env.wrappers={wrappers}")


def test_atari_frames_start_at_random_and_show_both_objects():
    environment = make(f"env.wrappers={{_target_:{ATARI_FRAMES},noops:3}}", "env.action_repeat=4")
    starts = set()
    for seed in range(30):
        environment.reset(seed)
        starts.add(start := int(environment.latest["image"].max()))
        environment.step(PRESS)
        assert sorted(environment.latest["image"][0, :2, 0]) == [start + 3, start + 4]
        assert environment.score == 20
    assert starts == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("preset", "module", "packages"),
    [("atari", "ale_py", "ale-py"), ("crafter", "crafter", "crafter")]
    + [(f"dmc_{kind}", "dm_control", "dm_control shimmy") for kind in ("vision", "proprio")],
)
def test_a_missing_package_is_named_with_its_command(monkeypatch, preset, module, packages):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=f"`pip install {packages}`"):
        trainer_of(f"preset=dreamer_{preset}").build_model()


class StandInGame:
    """Has crafter.Env's interface. Action 1 is deadly, and the picture shows the seed."""

    observation_space, action_space = gym.spaces.Box(0, 255, (16, 16, 3)), gym.spaces.Discrete(2)

    def __init__(self, seed, reward, length=3):
        self.image, self.reward, self.left = (
            np.full((16, 16, 3), seed % 256, np.uint8),
            reward,
            length,
        )

    def reset(self):
        return self.image

    def step(self, action):
        self.left -= 1
        done, info = action or not self.left, {"discount": 1.0 - action, "player_pos": []}
        return self.image.copy(), float(self.reward), done, info


@pytest.mark.parametrize(("action", "steps", "died"), [(PRESS, 1, True), ([1.0, 0.0], 3, False)])
def test_in_crafter_only_death_is_terminal_and_the_seed_makes_the_world(
    monkeypatch, action, steps, died
):
    adapter = f"{suites.__package__}.crafter_env"
    monkeypatch.setitem(sys.modules, "crafter", types.SimpleNamespace(Env=StandInGame))
    monkeypatch.setitem(sys.modules, adapter, None)  # So that the stand-in's is removed again.
    del sys.modules[adapter]
    environment, worlds = make("env.id=crafter/Reward-v1", "env.action_repeat=1"), []
    for seed in (1, 2, 1):
        environment.reset(seed)
        worlds.append(environment.latest["image"].max())
    assert worlds[0] == worlds[2] != worlds[1]
    while not environment.done:
        environment.step(action)
    assert (environment.score, environment.latest["is_terminal"]) == (steps, died)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "module", "shape", "actions"),
    [
        ("atari", "ale_py", (96, 96, 1), 18),
        ("atari100k", "ale_py", (64, 64, 3), 6),
        ("crafter", "crafter", (64, 64, 3), 17),
        ("dmc_vision", "shimmy", (64, 64, 3), 6),
        ("dmc_proprio", "shimmy", (24,), 6),
    ],
)
def test_a_real_suites_episode_is_restored_exactly(preset, module, shape, actions):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"needs {module}")
    config = trainer_of(f"preset=dreamer_{preset}").config
    original, restored = (Environment(config.env, config.model.image_size) for _ in range(2))
    moves = np.random.default_rng(0).random((135, actions)).tolist()
    original.step(moves[0])  # What came before an episode must not matter.
    original.reset(seed=4)
    for move in moves[:130]:
        original.step(move)
    assert restored.restore(original.state_dict())
    for move in moves[130:]:
        original.step(move)
        restored.step(move)
        np.testing.assert_equal(restored.latest, original.latest)
    assert original.latest["image" if len(shape) == 3 else "vector"].shape == shape
