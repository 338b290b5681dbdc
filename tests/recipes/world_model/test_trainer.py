import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import safetrain
from safetrain.__main__ import main
from safetrain.recipes.world_model.trainer import DreamerTrainer
from tests.recipes.world_model.runs import SIX_STEPS, assert_same_run, interrupted_copy, rows, run
from tests.recipes.world_model.samples import (
    TINY,
    TINY_AGENT,
    TINY_OFFICIAL,
    as_chunk,
    episode_folder,
)


@pytest.mark.slow
def test_the_agent_learns_in_fp16(tmp_path):
    task = ("env.id=Lamp-v0", "env.action_repeat=1", "env.prefill=200", "agent.horizon=1")
    sizes = ("model.units=16", "model.recurrent=16", "trainer.batch_size=32")
    rates = ("optimizer.lr=0.02", "agent.actor_lr=0.015", "agent.critic_lr=0.02")
    rest = (
        "agent.discount=0.5",
        "agent.entropy=0.05",
        "loss.vector=1",
        "loss.reward=10",
        "agent.slow_critic_rate=1",
        "trainer.max_steps=60",
    )
    summary = run(tmp_path / "run", *TINY_AGENT, *task, *sizes, *rates, *rest)
    assert summary["metrics"]["eval_return"] == 14  # The best; chance is 2.8.
    # One imagined step earns 1 at most, so the rest is the critic's. With this discount, 2 is all.
    assert 1.2 < rows(tmp_path / "run", "train")[-1]["imagined_return"] < 2.2
    assert summary["precision"]["dropped_steps"] == 0
    assert summary["precision"]["half_fraction"] >= 0.9


@pytest.mark.parametrize(
    "settings",
    [
        ("replay.capacity=12",),
        ("env.id=Pendulum-v1", "model.blocks=2", "trainer.accumulate=2", "precision=bf16"),
        (*TINY_OFFICIAL, "replay.capacity=14", "precision=bf16", "env.steps_per_update=9"),
    ],
)
def test_a_resume_in_mid_episode_ends_with_the_same_bits(tmp_path, settings):
    folder = tmp_path / "run"
    run(folder, *TINY_AGENT, *SIX_STEPS, *settings)
    copy = interrupted_copy(folder)
    assert main([f"resume={copy}"]) == 0
    assert_same_run(folder, copy)
    curves = {(each / "pictures/returns.png").read_bytes() for each in (folder, copy)}
    assert len(curves) == 1


def test_an_environment_that_cannot_be_restored_says_so_and_goes_on(tmp_path, caplog):
    run(tmp_path / "run", *TINY_AGENT, *SIX_STEPS, "env.id=Clock-v0", "precision=fp32")
    copy = interrupted_copy(tmp_path / "run")
    assert main([f"resume={copy}"]) == 0
    assert "Clock-v0 cannot be restored: in 2 of 2 copies" in caplog.text
    assert [row["step"] for row in rows(copy, "train")] == [1, 2, 3, 4, 5, 6]


def test_the_slow_critic_trails_the_critic_once_per_update(tmp_path):
    settings = ("trainer.max_steps=1", "trainer.accumulate=3", "agent.slow_critic_rate=0.25")
    run(tmp_path / "run", *TINY_AGENT, *settings, "precision=fp32")
    weights = load_file(tmp_path / "run/model.safetensors")
    output = weights["critic.network.3.weight"]  # It starts at zero.
    assert output.any()
    torch.testing.assert_close(weights["critic.slow.3.weight"], 0.25 * output)


def test_pixels_give_an_animation_and_task_eval_plays_the_saved_agent(tmp_path):
    pytest.importorskip("pygame")
    settings = ("preset=dreamer_pixels", "trainer.max_steps=1", "precision.audit_every=0")
    trained = run(tmp_path / "run", *TINY_AGENT, *settings)
    played = run(tmp_path / "eval", "task=eval", f"checkpoint={tmp_path / 'run'}")
    assert played["metrics"] == trained["metrics"]
    assert trained["metrics"]["repeat_last_error"] > 0
    with Image.open(tmp_path / "eval/pictures/open_loop.gif") as animation:
        assert animation.n_frames > 4


@pytest.mark.slow
def test_offline_training_beats_repeating_the_last_observation(tmp_path):
    data = episode_folder(tmp_path / "data", count=40, convert=as_chunk)
    settings = ("model.recurrent=16", "model.units=32", "model.latents=4", "replay.length=8")
    schedule = ("trainer.max_steps=100", "trainer.batch_size=32", "optimizer.lr=0.02")
    arguments = ("recipe=dreamer_offline", f"data.train={data}", *TINY, *settings, *schedule)
    metrics = run(tmp_path / "run", *arguments, "precision=fp32")["metrics"]
    assert metrics["open_loop_error"] < 0.6 * metrics["repeat_last_error"]


def test_offline_training_resumes_to_the_same_bits_after_its_data_has_moved(tmp_path):
    data = episode_folder(tmp_path / "data")
    run(tmp_path / "run", "recipe=dreamer_offline", f"data.train={data}", *TINY, *SIX_STEPS)
    copy, moved = interrupted_copy(tmp_path / "run"), data.rename(tmp_path / "moved")
    assert main([f"resume={copy}", f"data.train={moved}"]) == 0
    assert_same_run(tmp_path / "run", copy)


@pytest.mark.parametrize("preset", ["dreamer_pendulum", "dreamer_paper"])
def test_a_preset_builds_an_agent_with_three_optimizers_that_cover_it(preset):
    trainer = DreamerTrainer(safetrain.load_config("recipe=dreamer", f"preset={preset}"))
    trainer.model = trainer.build_model()
    groups = [each.param_groups[0]["params"] for each in trainer.build_optimizers().values()]
    trainable = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    assert len(groups) == 3
    assert sorted(id(weight) for group in groups for weight in group) == sorted(map(id, trainable))


@pytest.mark.parametrize(("dtype", "eps"), [("fp16", 1e-7), ("fp32", 1e-8)])
def test_only_the_world_models_eps_depends_on_the_precision(dtype, eps):
    trainer = DreamerTrainer(safetrain.load_config(*TINY_AGENT, f"precision={dtype}"))
    trainer.model = trainer.build_model()
    found = {name: each.param_groups[0]["eps"] for name, each in trainer.build_optimizers().items()}
    assert found == {"world_model": eps, "actor": 1e-5, "critic": 1e-5}


@pytest.mark.parametrize(
    "setting",
    [
        "model.blocks=3",
        "model.image_size=48",
        "agent.discount=1.5",
        "agent.horizon=0",
        "loss.vector=-1",
        "replay.capacity=5",
        "env.id=Nowhere-v0",
        "optimizer.name=sgd",
        "env.max_frames=10",
        "env.wrappers=[ClipRewards]",
        "model.design=official2",
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(tmp_path, capsys, setting):
    assert main([*TINY_AGENT, setting, f"output_dir={tmp_path / 'run'}"]) != 0
    assert setting.split("=")[0] in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
