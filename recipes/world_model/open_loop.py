"""Judges a world model by what it predicts from a few observations and the actions after them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .spaces import Arrays, Steps, stack, tensors
from .world_model import WorldModel

CONTEXT, HORIZON = 5, 15
MAX_WINDOWS = 64


@dataclass(frozen=True)
class OpenLoop:
    """True sequences (time first) of the image, or else the vector, and their predicted ends."""

    key: str
    truth: Tensor
    predicted: Tensor
    metrics: dict[str, Tensor]


def windows(episodes: Sequence[Arrays], device: torch.device) -> Steps:
    """`spread_windows`, for the networks."""
    return tensors(spread_windows(episodes), device)


def spread_windows(episodes: Sequence[Arrays]) -> Arrays:
    """A batch of sequences spread evenly over ``episodes``, shortened if all of those are short."""
    length = min(CONTEXT + HORIZON, max(len(episode["reward"]) for episode in episodes))
    pieces = [
        {key: value[start : start + length] for key, value in episode.items()}
        for episode in episodes
        for start in range(0, len(episode["reward"]) - length + 1, length)
    ]
    chosen = np.linspace(0, len(pieces) - 1, min(len(pieces), MAX_WINDOWS), dtype=int)
    return stack([pieces[index] for index in chosen], axis=1)


def predict(model: WorldModel, steps: Steps) -> OpenLoop:
    """The model's mean squared error, beside that of repeating the last observation that it saw."""
    key = "image" if "image" in steps else "vector"
    context = min(CONTEXT, len(steps[key]) // 2)
    predicted = model.open_loop(steps, context)
    truth, guess = model.scale(steps)[key], model.scale(predicted)[key]
    metrics = {
        "open_loop_error": (guess - truth[context:]).square().mean(),
        "repeat_last_error": (truth[context - 1] - truth[context:]).square().mean(),
    }
    return OpenLoop(key, steps[key], predicted[key], metrics)
