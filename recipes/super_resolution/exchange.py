"""Networks from and for spandrel, the library with which chaiNNer and ComfyUI load weights."""

import logging
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safetrain.errors import ConfigError

from . import weights
from .models import EDSR, RCAN, SwinIR
from .models.base import DIV2K_MEAN

logger = logging.getLogger("safetrain")


class Imported(nn.Module):
    """One of spandrel's networks, from RGB in 0-1 to RGB in 0-1.

    spandrel's own call clamps the result, which would hide an overflow, and cannot be exported.
    """

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.module = descriptor.model  # A prefix that spandrel drops, so it reads an export too.
        self.scale: int = descriptor.scale
        self.alignment: int = descriptor.size_requirements.multiple_of
        self._padding = descriptor.size_requirements.get_padding
        self._call = descriptor._call_fn
        self._channels: int = descriptor.input_channels

    def forward(self, rgb: Tensor) -> Tensor:
        batch, _, height, width = rgb.shape
        # A greyscale network takes each channel alone. Some networks write to their input.
        x = rgb.reshape(-1, self._channels, height, width).clone()
        right, bottom = self._padding(width, height)
        if right or bottom:
            mirrored = min(right, width - 1), min(bottom, height - 1)
            x = F.pad(x, (0, mirrored[0], 0, mirrored[1]), mode="reflect")
            x = F.pad(x, (0, right - mirrored[0], 0, bottom - mirrored[1]), mode="replicate")
        x = self._call(self.module, x)[..., : height * self.scale, : width * self.scale]
        return x.reshape(batch, 3, *x.shape[2:])


def from_spandrel(path: Path, misfit: ConfigError) -> Imported:
    """The network in ``path``. ``misfit`` says why it is not the configured one."""
    try:
        import spandrel
    except ImportError as error:
        remedy = f"For other networks, install safetrain's spandrel extra ({error})"
        raise ConfigError(f"{misfit}. {remedy}") from None
    content = weights.read(path)
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(content)
    except spandrel.UnsupportedModelError:
        raise ConfigError(f"{misfit}. spandrel does not know it either") from None
    except Exception as error:  # Each architecture fails in its own ways on a file of its kin.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ConfigError(f"{misfit}. spandrel cannot load it either ({cause})") from error
    name, channels = descriptor.architecture.name, descriptor.input_channels
    if descriptor.purpose == "Inpainting":
        raise ConfigError(f"weights={path} is {name}, which needs a mask as well as a picture")
    if channels not in (1, 3) or channels != descriptor.output_channels:
        raise ConfigError(
            f"weights={path} is a {name} from {channels} channels to {descriptor.output_channels}; "
            "use a network from RGB to RGB, or from grey to grey"
        )
    weights.require_finite(descriptor.model, path)
    logger.info(
        "%s is not the configured model; it runs as spandrel's x%d %s",
        path.name,
        descriptor.scale,
        name,
    )
    return Imported(descriptor)


@torch.no_grad()
def for_spandrel(model: nn.Module) -> dict[str, Tensor]:
    """A state dict from which spandrel builds a network that gives ``model``'s pictures."""
    if not isinstance(model, EDSR | RCAN | SwinIR):
        name = type(model).__name__
        raise ConfigError(f"task=spandrel converts EDSR, RCAN and SwinIR, and this is {name}")
    source = _as_rcan(model) if isinstance(model, EDSR) else model
    state = {key: value.cpu().clone().contiguous() for key, value in source.state_dict().items()}
    if isinstance(source, RCAN) and source.scale == 1 and len(state["head.0.weight"]) != 64:
        raise ConfigError("at scale 1, spandrel reads this network only with model.width=64")
    if isinstance(model, SwinIR):
        if not torch.allclose(model.mean.flatten().cpu(), torch.tensor(DIV2K_MEAN)):
            raise ConfigError(
                f"spandrel's SwinIR needs model.mean={list(DIV2K_MEAN)}; train with it"
            )
        # spandrel takes a window of 7 for a JPEG model's, whose pixels are in 0-255.
        gain = model.pixel_range / (255 if model.alignment == 7 else 1)
        state["conv_first.weight"] *= gain
        state["upsample.0.weight"] /= gain
        state["upsample.0.bias"] /= gain
    return state


def _as_rcan(edsr: Any) -> RCAN:
    """spandrel has no EDSR. This RCAN, of one group and with its gates shut half-way, equals it."""
    *blocks, last = edsr.body
    width, mean = last.out_channels, edsr.mean.flatten().tolist()
    rcan: Any = RCAN(edsr.scale, width, 1, len(blocks), width, edsr.pixel_range, mean)
    group, closing = rcan.body

    def copy(target: nn.Module, source: nn.Module, gain: float = 1) -> None:
        target.load_state_dict({key: gain * value for key, value in source.state_dict().items()})

    copy(rcan.head, edsr.head)
    for ours, theirs in zip(blocks, group.body, strict=False):
        copy(theirs.body[0], ours.body[0])
        copy(theirs.body[2], ours.body[2], 2 * ours.res_scale)
        copy(theirs.body[3], theirs.body[3], 0)
    # The group's skip and the long one both add the head's features, so the tail gets twice EDSR's.
    copy(group.body[-1], last, 2)
    nn.init.dirac_(closing.weight)
    nn.init.zeros_(closing.bias)
    copy(rcan.tail, edsr.tail)
    next(rcan.tail.parameters()).div_(2)
    return rcan
