"""The Dreamer recipe's agent in hand-written loops, for the benchmarks to compare."""

from collections.abc import Sequence

import torch
from torch import Tensor

import safetrain
from safetrain.recipes.world_model.experience import Experience, Player
from safetrain.recipes.world_model.spaces import Steps
from safetrain.recipes.world_model.trainer import DreamerTrainer


class Plain:
    """The recipe's networks, optimizers, schedule and play, in plain fp32 PyTorch."""

    def __init__(self, overrides: Sequence[str]) -> None:
        trainer = DreamerTrainer(safetrain.load_config("recipe=dreamer", *overrides))
        self.config, self.device = trainer.config, trainer.device
        torch.manual_seed(self.config.seed)
        self.agent = trainer.model = trainer.build_model().to(self.device)
        self.optimizers = trainer.optimizers = trainer.build_optimizers()
        trainer.total_steps = self.config.trainer.max_steps
        self.schedulers = trainer.build_schedulers()
        self.returns: list[float] = []
        player = Player(self.agent, self.config, self.config.env.copies)
        self._batches = iter(Experience(player, self.config, self.returns.append))

    def next_batch(self) -> Steps:
        return {key: value.to(self.device) for key, value in next(self._batches).items()}

    def update(self, batch: Steps) -> None:
        self.agent.zero_grad()
        self.backward(batch)
        for optimizer in self.optimizers.values():
            parameters = optimizer.param_groups[0]["params"]
            torch.nn.utils.clip_grad_norm_(parameters, self.config.trainer.clip_grad_norm or 1e30)
        self.step()
        for scheduler in self.schedulers.values():
            scheduler.step()

    def loss(self, batch: Steps) -> Tensor:
        return self.agent(batch)[0]

    def backward(self, batch: Steps) -> None:
        self.loss(batch).backward()

    def step(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.step()


class Guarded(Plain):
    """safetrain's fp16."""

    def __init__(self, overrides: Sequence[str]) -> None:
        super().__init__(overrides)
        self.precision = safetrain.MixedPrecision(self.agent, self.optimizers)

    def backward(self, batch: Steps) -> None:
        self.precision.backward(lambda: self.loss(batch))

    def step(self) -> None:
        self.precision.step()


class TorchAmp(Plain):
    """torch.autocast in fp16 with one GradScaler, as torch documents it for several optimizers."""

    def __init__(self, overrides: Sequence[str]) -> None:
        super().__init__(overrides)
        self.scaler = torch.amp.GradScaler(self.device.type)
        self.skipped = 0

    def backward(self, batch: Steps) -> None:
        with torch.autocast(self.device.type, torch.float16):
            loss = self.loss(batch)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers.values():
            self.scaler.unscale_(optimizer)

    def step(self) -> None:
        scale = self.scaler.get_scale()
        for optimizer in self.optimizers.values():
            self.scaler.step(optimizer)
        self.scaler.update()
        self.skipped += self.scaler.get_scale() < scale
