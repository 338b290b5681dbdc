"""``env.max_frames``, and returns against frames."""

import pytest
import torch
from safetensors.torch import load_file

import safetrain
from safetrain.__main__ import main
from safetrain.recipes.world_model.experience import Experience, Player
from safetrain.recipes.world_model.trainer import DreamerTrainer
from tests.recipes.world_model.runs import rows, run
from tests.recipes.world_model.samples import TINY_AGENT

QUICK = (*TINY_AGENT, "precision=fp32")


@pytest.mark.parametrize(
    ("copies", "steps", "prefill", "repeat"),
    [(1, 1, 0, 1), (3, 2, 7, 2), (2, 5, 1, 4), (4, 1, 0, 1)],
)
def test_play_uses_its_budget_and_never_more(copies, steps, prefill, repeat):
    env = f"copies={copies} steps_per_update={steps} prefill={prefill} action_repeat={repeat}"
    overrides = [f"env.{each}" for each in [*env.split(), "id=Flicker-v0", "time_limit=1000"]]
    trainer = DreamerTrainer(safetrain.load_config(*QUICK, *overrides, "env.max_frames=61"))
    player = Player(trainer.build_model(), trainer.config, copies)
    experience = Experience(player, trainer.config, print)
    assert experience.batches_in_budget(61) == len(list(experience))
    played = sum(environment.env.unwrapped.frame for environment in player.environments)
    assert played == experience.frames
    assert 61 - (steps + copies) * repeat < played <= 61


def test_a_budget_alone_sets_the_length_of_the_run_and_of_its_schedule(tmp_path):
    summary = run(tmp_path / "run", *QUICK, "env.max_frames=64", "env.time_limit=6")
    assert (summary["status"], summary["steps"]) == ("finished", 8)
    rates = [row["lr"] for row in rows(tmp_path / "run", "train")]
    assert rates == pytest.approx([4e-3 * (8 - step) / 8 for step in range(8)])
    assert [row["frames"] for row in rows(tmp_path / "run", "eval_episodes")] == [64]
    episodes = rows(tmp_path / "run", "episode")
    assert [row["frames"] for row in episodes] == [2 * row["env_steps"] for row in episodes] != []


def test_the_default_number_of_updates_does_not_cut_a_budget_short():
    trainer = DreamerTrainer(safetrain.load_config("recipe=dreamer", "env.max_frames=1e6"))
    trainer.model, trainer.optimizers = trainer.build_model(), {}
    trainer.train_data()
    trainer.build_schedulers()
    assert trainer.total_steps == (1_000_000 // 2 - 1024) // 32


def test_fewer_updates_than_the_budget_allows_are_announced(tmp_path, caplog):
    assert run(tmp_path / "run", *QUICK, "env.max_frames=64", "trainer.max_steps=2")["steps"] == 2
    assert "is 8 updates, and trainer.max_steps ends the run after 2" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_every", [0, 1])
def test_a_raised_budget_gives_the_bits_of_the_longer_run(tmp_path, checkpoint_every):
    # The last checkpoint is written after the data has ended, or else before.
    settings = (*QUICK, "scheduler.name=constant", f"trainer.checkpoint_every={checkpoint_every}")
    for name, frames in (("whole", 64), ("parts", 41)):
        run(tmp_path / name, *settings, f"env.max_frames={frames}")
    for frames in (42, 52, 64):  # The first pays for no further batch.
        assert main([f"resume={tmp_path / 'parts'}", f"env.max_frames={frames}"]) == 0
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_run_goes_on_when_its_spent_budget_is_lifted(tmp_path):
    folder = tmp_path / "run"
    assert run(folder, *QUICK, "env.max_frames=41")["steps"] == 4
    lifted = (f"resume={folder}", "env.max_frames=null", "trainer.max_steps=6")
    assert run(folder, *lifted)["steps"] == 6
