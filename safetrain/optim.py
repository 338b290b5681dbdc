"""Adam and AdamW that are safe on parameters stored in 16 bits."""

from safetrain.scaling.adam import Adam, AdamW, raise_eps

__all__ = ["Adam", "AdamW", "raise_eps"]
