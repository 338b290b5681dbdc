"""Widened RNN cells: two widened linear layers, then the gates in 16 bits.

A model calls these once for each time step, where repeating the forward would double their cost.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.emulation.products import linear
from safetrain.emulation.recomputed import recomputed
from safetrain.runtime.tensors import Args, Function, Kwargs


def cell(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    return _cell(func, *args, **kwargs)


def _cell(
    func: Function,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    states = [hx] if isinstance(hx, Tensor) else hx
    if any(state.shape != (*input.shape[:-1], w_hh.size(-1)) for state in states):
        # A mistake that broadcasting could hide: let torch explain it.
        return recomputed(func, (input, hx, w_ih, w_hh, b_ih, b_hh), {}, input.dtype)
    from_input = linear(F.linear, (input, w_ih, b_ih), {}, input.dtype)
    from_state = linear(F.linear, (states[0], w_hh, b_hh), {}, input.dtype)
    return GATES[func](from_input, from_state, states[-1])


def _gru(from_input: Tensor, from_state: Tensor, hidden: Tensor) -> Tensor:
    input_reset, input_keep, input_new = from_input.chunk(3, -1)
    state_reset, state_keep, state_new = from_state.chunk(3, -1)
    new = input_new.addcmul((input_reset + state_reset).sigmoid(), state_new).tanh()
    # The share that changes, not the share kept: 16 bits resolve a value near 0, but not near 1.
    return hidden.lerp(new, (input_keep + state_keep).neg().sigmoid())


def _lstm(from_input: Tensor, from_state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    write, keep, new, read = (from_input + from_state).chunk(4, -1)
    memory = (keep.sigmoid() * memory).addcmul(write.sigmoid(), new.tanh())
    return read.sigmoid() * memory.tanh(), memory


GATES: dict[Function, Callable[[Tensor, Tensor, Tensor], Any]] = {
    torch.gru_cell: _gru,
    torch.lstm_cell: _lstm,
    torch.rnn_tanh_cell: lambda from_input, from_state, _: (from_input + from_state).tanh(),
    torch.rnn_relu_cell: lambda from_input, from_state, _: (from_input + from_state).relu(),
}
