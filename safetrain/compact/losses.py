"""A 16-bit model returns fp32 once it is wrapped, while its targets and class weights stay 16-bit.

Most of torch's losses promote such a pair. These raise an error, so their operands are widened.
"""

import functools

import torch
from torch import Tensor

from safetrain.compat import dispatch
from safetrain.runtime.tensors import Args, widen_call

_STRICT = """
    mse_loss_backward huber_loss_backward binary_cross_entropy binary_cross_entropy_backward
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    multi_margin_loss multi_margin_loss_backward
"""


@functools.cache
def accept_16_bit_targets() -> object:
    """For the rest of the process, since the cache keeps the kernels alive."""
    return dispatch.preparing(dict.fromkeys(_STRICT.split(), _promoted))


def _promoted(args: Args) -> Args:
    has_fp32 = any(isinstance(each, Tensor) and each.dtype is torch.float32 for each in args)
    return widen_call(args, {})[0] if has_fp32 else args
