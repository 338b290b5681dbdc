"""The networks. Each is a plain fp32 ``nn.Module`` from RGB in 0-1 to RGB in 0-1."""

from .base import Upscaler
from .edsr import EDSR
from .rcan import RCAN
from .swinir import SwinIR

__all__ = ["EDSR", "RCAN", "SwinIR", "Upscaler"]
