"""Any network as the recipe runs it on whole pictures, which may be of any size."""

import itertools

import torch
from torch import Tensor, nn

from safetrain.errors import ConfigError

from .models.base import pad_to_multiple


class Enlarger(nn.Module):
    """Gives ``network`` sides that are multiples of ``alignment``, and checks what it returns.

    With ``self_ensemble``, the result is the mean over the eight flips and rotations.
    """

    def __init__(
        self, network: nn.Module, scale: int, alignment: int = 1, self_ensemble: bool = False
    ) -> None:
        super().__init__()
        self.network = network
        self.scale, self.alignment, self.self_ensemble = scale, alignment, self_ensemble

    def forward(self, rgb: Tensor) -> Tensor:
        if not self.self_ensemble:
            return self._once(rgb)
        results = []
        for turns, flips in itertools.product(range(4), ([], [-1])):
            result = self._once(rgb.rot90(turns, (-2, -1)).flip(flips).contiguous())
            results.append(result.flip(flips).rot90(-turns, (-2, -1)))
        return torch.stack(results).mean(dim=0)

    def _once(self, rgb: Tensor) -> Tensor:
        result = enlarged(self.network, pad_to_multiple(rgb, self.alignment), self.scale)
        return result[..., : rgb.shape[-2] * self.scale, : rgb.shape[-1] * self.scale]


def enlarged(network: nn.Module, rgb: Tensor, scale: int) -> Tensor:
    """``network(rgb)``. A result of another shape could broadcast in a loss, unnoticed."""
    result = network(rgb)
    expected = [*rgb.shape[:2], rgb.shape[2] * scale, rgb.shape[3] * scale]
    found = list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
    if found != expected:
        raise ConfigError(
            f"{type(network).__name__} makes {found} of {list(rgb.shape)}, and scale {scale} needs "
            f"one tensor of {expected}. If its input's sides must be multiples of N pixels, set "
            "tile.alignment=N"
        )
    return result
