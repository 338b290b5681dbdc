"""Adam and AdamW that are safe on parameters stored in 16 bits, and DreamerV3's LaProp."""

from safetrain.scaling.adam import Adam, AdamW, raise_eps
from safetrain.scaling.laprop import LaProp

__all__ = ["Adam", "AdamW", "LaProp", "raise_eps"]
