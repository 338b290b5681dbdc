"""What the agent sees and does, in the one form that environments and episode files share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Steps by key, with leading axes for time, batch or both. The keys are ``image`` (uint8, channels
# last) or ``vector`` or both, ``action`` (the one that led to the observation; one-hot if
# discrete), ``reward``, ``is_first`` and ``is_terminal``.
Steps = dict[str, Tensor]
# The same on the host, where environments, files and the replay buffer live.
Arrays = dict[str, np.ndarray]


def stack(steps: Sequence[Arrays], axis: int = 0) -> Arrays:
    """Steps or sequences side by side on a new axis."""
    return {key: np.stack([step[key] for step in steps], axis) for key in steps[0]}


def tensors(steps: Arrays, device: torch.device | None = None) -> Steps:
    """``steps`` for the networks. Pixels travel to the device as uint8."""
    # CUDA stages host memory before the call returns. Other devices may read it later.
    queued = device is not None and device.type == "cuda"
    return {
        key: torch.as_tensor(value).to(device, non_blocking=queued) for key, value in steps.items()
    }


@dataclass(frozen=True)
class Spaces:
    """The sizes that a task gives the networks. A size of 0 means that the input is absent."""

    vector_size: int
    image_channels: int
    action_size: int
    discrete: bool

    def __str__(self) -> str:
        actions = f"{'discrete' if self.discrete else 'continuous'} actions"
        sizes = {
            "vector entries": self.vector_size,
            "image channels": self.image_channels,
            actions: self.action_size,
        }
        return ", ".join(f"{name}: {size}" for name, size in sizes.items() if size)

    @staticmethod
    def of(steps: Arrays, *, discrete: bool) -> "Spaces":
        """The sizes that ``steps`` have."""
        vector, image, action = (
            steps[key].shape[-1] if key in steps else 0 for key in ("vector", "image", "action")
        )
        return Spaces(vector, image, action, discrete)
