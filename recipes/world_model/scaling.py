"""Puts observations in the units that the encoder reads and the decoder writes.

Running statistics average over all batches so far, so that the networks' inputs settle.
"""

import torch
from torch import Tensor, nn

from .distributions import symexp, symlog
from .spaces import Spaces, Steps


class Centre(nn.Module):
    """The running mean of an observation."""

    mean: Tensor
    updates: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def update(self, sequences: Tensor) -> None:
        self.updates += 1
        self.mean += (sequences - self.mean).mean((0, 1)) / self.updates


class ImageScale(Centre):
    """Pixels in 0-1, less the mean image.

    With the background left in, the model ignores a small moving object for hundreds of updates.
    """

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / 255

    def inverse(self, scaled: Tensor) -> Tensor:
        return (scaled * 255 + self.mean).clamp(0, 255)


class VectorScale(Centre):
    """Standardises each entry of a vector, then applies symlog.

    Symlog alone leaves a small entry, such as a pole's angle, with no weight in the loss.
    """

    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("variance", torch.ones(size))

    @property
    def deviation(self) -> Tensor:
        return self.variance.sqrt().clamp(min=0.01)

    def update(self, sequences: Tensor) -> None:
        super().update(sequences)
        variance = (sequences - self.mean).square().mean((0, 1))
        self.variance += (variance - self.variance) / self.updates

    def forward(self, vectors: Tensor) -> Tensor:
        return symlog((vectors - self.mean) / self.deviation)

    def inverse(self, scaled: Tensor) -> Tensor:
        return symexp(scaled) * self.deviation + self.mean


class FixedImageScale(nn.Module):
    """Pixels from -0.5 to 0.5."""

    def update(self, sequences: Tensor) -> None:
        """It keeps no statistics."""

    def forward(self, images: Tensor) -> Tensor:
        return images / 255 - 0.5

    def inverse(self, scaled: Tensor) -> Tensor:
        return ((scaled + 0.5) * 255).clamp(0, 255)


class FixedVectorScale(nn.Module):
    """Symlog alone."""

    def update(self, sequences: Tensor) -> None:
        """It keeps no statistics."""

    def forward(self, vectors: Tensor) -> Tensor:
        return symlog(vectors)

    def inverse(self, scaled: Tensor) -> Tensor:
        return symexp(scaled)


class ObservationScale(nn.Module):
    """Scales the image and the vector of some steps, whichever the task has."""

    def __init__(self, spaces: Spaces, image_size: int, *, running: bool = True) -> None:
        super().__init__()
        self.parts: dict[str, ImageScale | VectorScale | FixedImageScale | FixedVectorScale] = {}
        if spaces.image_channels:
            shape = (image_size, image_size, spaces.image_channels)
            self.parts["image"] = ImageScale(*shape) if running else FixedImageScale()
        if spaces.vector_size:
            self.parts["vector"] = (
                VectorScale(spaces.vector_size) if running else FixedVectorScale()
            )
        for key, part in self.parts.items():
            self.add_module(key, part)

    def update(self, sequences: Steps) -> None:
        for key, part in self.parts.items():
            part.update(sequences[key])

    def forward(self, steps: Steps) -> Steps:
        return {key: part(steps[key]) for key, part in self.parts.items()}

    def inverse(self, scaled: Steps) -> Steps:
        return {key: part.inverse(scaled[key]) for key, part in self.parts.items()}
