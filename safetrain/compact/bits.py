"""An fp32 number as a bf16 one, its high half, and the 16 low bits that rounding took off.

The low bits hang on the high half's storage and are laid out like it, so every view and alias of
a weight finds its own. An fp16 copy of a weight has them too: all but those that lie below 3e-8.
The functions here expect subclasses to be switched off.
"""

from __future__ import annotations

import torch
from torch import Tensor

from safetrain.runtime.tensors import HALF

LOW = "low_bits"
_NAN = 0x7FC00000  # CUDA's own NaN has every bit set, and would be rounded up to a zero.


def join(high: Tensor, low: Tensor | None) -> Tensor:
    """The fp32 numbers, in a new tensor whose gradient goes to ``high``."""
    wide = high.float()
    if low is not None:
        # Something that knows no low bits may have written a zero, below which lies a NaN.
        wide.data.view(torch.int32).add_(torch.where(high == 0, low.clamp(min=0), low))
    return wide


def split(wide: Tensor) -> tuple[Tensor, Tensor]:
    """The bits of the nearest bf16 numbers, and what is left. Both are int16."""
    bits = torch.where(wide.isnan(), _NAN, wide.view(torch.int32))
    low = bits.short()  # It wraps around, and so is negative just when the rest is rounded up.
    return bits.add_(0x8000).bitwise_right_shift_(16).short(), low


def halves(wide: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What ``join`` takes."""
    if dtype is torch.bfloat16:
        rounded, low = split(wide)
        return rounded.view(dtype), low
    high = wide.to(dtype)
    low = (wide.view(torch.int32) - high.float().view(torch.int32)).clamp_(-0x8000, 0x7FFF)
    return high, low.mul_(high.isfinite()).short()


def low_of(high: Tensor, name: str = LOW) -> Tensor | None:
    """A view of a tensor's low bits. None stands for zeros."""
    is_dense = high.dtype in HALF and high.layout is torch.strided
    low: Tensor | None = vars(high.untyped_storage()).get(name) if is_dense else None
    return None if low is None else low.as_strided(high.shape, high.stride(), high.storage_offset())


def make_room(high: Tensor, name: str = LOW, dtype: torch.dtype = torch.int16) -> Tensor:
    """``low_of``, allocated if need be. It then stays where it is, as a CUDA graph requires."""
    storage = high.untyped_storage()
    if name not in vars(storage):
        with torch.inference_mode(False):
            size = storage.size() // high.element_size()
            vars(storage)[name] = torch.zeros(size, dtype=dtype, device=high.device)
    low: Tensor = vars(storage)[name]
    return low.as_strided(high.shape, high.stride(), high.storage_offset())


def master(high: Tensor) -> Tensor:
    return join(high, low_of(high))


def store(high: Tensor, wide: Tensor) -> None:
    """Give a tensor these fp32 values. One that has no low bits gets them only if it needs them."""
    rounded, low = halves(wide.detach(), high.dtype)
    high.detach().copy_(rounded)
    if low_of(high) is not None or (not low.is_meta and low.any()):
        make_room(high).copy_(low)


def narrowed(wide: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """A new 16-bit tensor that holds all of these fp32 values."""
    high = torch.empty_like(wide, dtype=dtype, requires_grad=False)
    store(high, wide)
    return high


def restored(rounded: Tensor, present: Tensor) -> Tensor:
    """Plain 16-bit values in fp32. Those that are only ``present``'s, rounded, get their bits back.

    Code that reads a weight, casts it to the weight's dtype and writes it back then loses nothing.
    """
    wide = master(present.detach())
    is_same = (rounded == present) | (rounded == wide.to(rounded.dtype))  # They differ in a tie.
    return torch.where(is_same, wide, rounded.float())
