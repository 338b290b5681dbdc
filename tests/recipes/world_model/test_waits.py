"""How often the recipe makes the host wait for a CUDA device."""

import warnings

import pytest
import torch

import safetrain
from safetrain.recipes.world_model.trainer import DreamerTrainer
from tests.recipes.world_model.samples import TINY_AGENT, TINY_OFFICIAL


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("settings", "waits"), [((), 2), (("env.id=Pendulum-v1",), 1), (TINY_OFFICIAL, 2)]
)
def test_the_recipe_waits_only_for_actions_and_kept_states_on_cuda(settings, waits):
    config = safetrain.load_config(*TINY_AGENT, *settings, "env.steps_per_update=2")
    trainer = DreamerTrainer(config)
    trainer.model = trainer.build_model().cuda()
    trainer.log = lambda *_: None  # An episode may end, and there is no run to record it in.
    optimizers, batches = trainer.build_optimizers(), iter(trainer.train_data())

    def step():
        batch = {key: value.cuda(non_blocking=True) for key, value in next(batches).items()}
        loss, metrics = trainer.compute_loss(batch)
        loss.backward()
        for optimizer in optimizers.values():
            optimizer.step()
        if "state" in metrics:
            trainer.experience.keep_states(metrics["state"])

    step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found = [each for each in caught if "called a synchronizing" in str(each.message)]
    assert len(found) == waits, [f"{each.filename}:{each.lineno}" for each in found]
