"""A small call of every function in the kernel table, in each of its forms."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from safetrain.runtime.tensors import map_call


class T:
    """A floating operand of this shape."""

    def __init__(self, *shape):
        self.shape = shape


@dataclass
class Call:
    func: object
    args: tuple
    kwargs: dict
    multiply_adds: int

    def build(self, dtype, device="cpu"):
        """Arguments and their floating leaves. Values are exact in fp16 and bf16 alike."""
        generator, leaves = torch.Generator().manual_seed(0), []

        def leaf(operand):
            values = torch.randint(-32, 33, operand.shape, generator=generator) / 64
            leaves.append(values.to(device, dtype).requires_grad_())
            return leaves[-1]

        def moved(mask):
            return mask.to(device) if mask.dtype is torch.bool else mask

        args, kwargs = tree_map_only(T, leaf, map_call(moved, self.args, self.kwargs))
        return args, kwargs, leaves


def call(multiply_adds, func, *args, **kwargs):
    return Call(func, args, kwargs, multiply_adds)


def layer(gates):
    return [T(4 * gates, 3), T(4 * gates, 4), T(4 * gates), T(4 * gates)]


ATTEND = F.scaled_dot_product_attention
QKV = (T(2, 2, 3, 4), T(2, 2, 5, 4), T(2, 2, 5, 4))
MASK = torch.ones(3, 5, dtype=torch.bool).tril()
PACKED = (T(5, 3), torch.tensor([2, 2, 1]))
ONE_LAYER = (True, 1, 0.0, True, False)
H = T(1, 2, 4)

CALLS = {
    "linear": call(120, F.linear, T(2, 3, 4), T(5, 4), T(5)),
    "linear of a vector": call(20, F.linear, T(4), T(5, 4)),
    "linear by a vector": call(12, F.linear, T(3, 4), T(4)),
    "linear by keyword": call(60, F.linear, bias=T(5), weight=T(5, 4), input=T(3, 4)),
    "linear of no rows": call(0, F.linear, T(0, 4), T(5, 4), None),
    "bilinear": call(120, F.bilinear, T(2, 3), T(2, 4), T(5, 3, 4), T(5)),
    "matmul": call(24, torch.matmul, T(2, 3), T(3, 4)),
    "matmul broadcast": call(240, Tensor.matmul, T(2, 1, 2, 3), T(5, 3, 4)),
    "matmul batch by matrix": call(120, Tensor.__matmul__, T(5, 2, 3), T(3, 4)),
    "matmul matrix by batch": call(120, torch.linalg.matmul, T(2, 3), T(5, 3, 4)),
    "matmul vector by batch": call(60, torch.matmul, T(3), T(5, 3, 4)),
    "matmul vector by matrix": call(12, torch.matmul, T(3), other=T(3, 4)),
    "matmul batch by vector": call(30, torch.matmul, other=T(3), input=T(5, 2, 3)),
    "matmul of vectors": call(3, torch.matmul, T(3), T(3)),
    "rmatmul": call(24, Tensor.__rmatmul__, T(3, 4), T(2, 3)),
    "mm": call(24, torch.mm, T(2, 3), mat2=T(3, 4)),
    "bmm": call(120, torch.bmm, T(5, 2, 3), T(5, 3, 4)),
    "mv": call(6, torch.mv, T(2, 3), vec=T(3)),
    "dot": call(3, torch.dot, T(3), tensor=T(3)),
    "addmm": call(24, torch.addmm, T(4), T(2, 3), T(3, 4)),
    "addmm scaled": call(24, torch.addmm, T(2, 1), mat2=T(3, 4), mat1=T(2, 3), beta=2, alpha=0.5),
    "baddbmm": call(120, torch.baddbmm, T(1, 4), T(5, 2, 3), T(5, 3, 4), beta=0),
    "addbmm": call(120, torch.addbmm, T(2, 4), batch1=T(5, 2, 3), batch2=T(5, 3, 4), alpha=2),
    "addmv": call(6, torch.addmv, T(2), mat=T(2, 3), vec=T(3)),
    "einsum": call(120, torch.einsum, "bij, bjk -> bik", T(5, 2, 3), T(5, 3, 4)),
    "einsum of a list": call(240, torch.einsum, "...ij,...jk", [T(2, 1, 2, 3), T(5, 3, 4)]),
    "einsum by sublists": call(24, torch.einsum, T(2, 3), [0, 1], T(3, 4), [1, 2], [2, 0]),
    "tensordot": call(120, torch.tensordot, T(2, 3, 4), T(3, 4, 5), dims=2, out=None),
    "inner": call(24, torch.inner, T(2, 3), T(4, 3)),
    "multi_dot": call(64, torch.linalg.multi_dot, [T(2, 3), T(3, 4), T(4, 5)]),
    "conv1d": call(144, F.conv1d, T(2, 2, 6), T(3, 2, 3), T(3)),
    "conv2d": call(648, F.conv2d, T(1, 4, 5, 5), T(4, 2, 3, 3), T(4), (2, 2), (1, 1), (1, 1), 2),
    "conv2d same": call(720, F.conv2d, T(1, 2, 4, 5), T(3, 2, 2, 3), padding="same"),
    "conv2d same dilated": call(160, F.conv2d, T(1, 2, 4, 5), T(1, 2, 2, 2), None, 1, "same", 2),
    "conv2d valid unbatched": call(
        216, F.conv2d, T(2, 4, 4), weight=T(3, 2, 3, 3), padding="valid"
    ),
    "conv3d": call(256, F.conv3d, T(1, 2, 3, 3, 3), T(2, 2, 2, 2, 2), stride=[1]),
    "conv_transpose1d unbatched": call(72, F.conv_transpose1d, T(2, 4), T(2, 3, 3), T(3)),
    "conv_transpose2d": call(
        648, F.conv_transpose2d, T(1, 4, 3, 3), T(4, 2, 3, 3), T(4), 2, 1, 1, 2
    ),
    "conv_transpose3d": call(
        128, F.conv_transpose3d, T(1, 2, 2, 2, 2), T(2, 1, 2, 2, 2), dilation=2
    ),
    "convolution": call(
        72, torch.convolution, T(1, 2, 4), T(2, 3, 3), None, [1], [0], [1], True, [0], 1
    ),
    "conv_tbc": call(144, F.conv_tbc, T(6, 2, 2), T(3, 2, 3), T(3)),
    "attention": call(480, ATTEND, *QKV),
    "attention causal": call(480, ATTEND, *QKV, is_causal=True, scale=0.3),
    "attention boolean mask": call(480, ATTEND, *QKV, MASK),
    "attention learnt mask": call(480, ATTEND, *QKV, attn_mask=T(3, 5)),
    "attention grouped": call(960, ATTEND, T(2, 4, 3, 4), *QKV[1:], enable_gqa=True),
    "attention unbatched": call(90, ATTEND, query=T(3, 4), key=T(5, 4), value=T(5, 2)),
    "lstm": call(672, torch.lstm, T(3, 2, 3), (H, H), layer(4), *ONE_LAYER, False),
    "lstm packed": call(560, torch.lstm, *PACKED, (H, H), layer(4), *ONE_LAYER),
    "gru": call(504, torch.gru, T(2, 3, 3), H, layer(3), *ONE_LAYER, True),
    "gru packed": call(420, torch.gru, *PACKED, H, layer(3), *ONE_LAYER),
    "rnn_tanh": call(168, torch.rnn_tanh, T(3, 2, 3), H, layer(1), *ONE_LAYER, False),
    "rnn_relu": call(168, torch.rnn_relu, T(3, 2, 3), H, layer(1), *ONE_LAYER, False),
    "lstm_cell": call(224, torch.lstm_cell, T(2, 3), (T(2, 4), T(2, 4)), *layer(4)),
    "gru_cell": call(168, torch.gru_cell, T(2, 3), T(2, 4), *layer(3)),
    "rnn_tanh_cell": call(56, torch.rnn_tanh_cell, T(2, 3), T(2, 4), *layer(1)),
    "rnn_relu_cell": call(56, torch.rnn_relu_cell, T(2, 3), T(2, 4), *layer(1)[:2], None, None),
}
