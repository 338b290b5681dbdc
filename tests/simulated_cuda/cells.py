"""The fused recurrent cells, which exist on CUDA alone."""

import torch

_library = torch.library.Library("aten", "IMPL")


def install():
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)


def _same_dtype(*tensors):
    if len({each.dtype for each in tensors if each is not None}) > 1:
        raise RuntimeError("a fused cell expected one scalar type")
    return [0 if each is None else each.float() for each in tensors]


def _gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        i, h, old, ib, hb = _same_dtype(input_gates, hidden_gates, hx, input_bias, hidden_bias)
        (ir, iz, new), (hr, hz, hn) = (i + ib).chunk(3, 1), (h + hb).chunk(3, 1)
        new = (new + (ir + hr).sigmoid() * hn).tanh()
        return (new + (iz + hz).sigmoid() * (old - new)).to(hx.dtype), hx.new_empty(0)


def _lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        i, h, old, ib, hb = _same_dtype(input_gates, hidden_gates, cx, input_bias, hidden_bias)
        enter, forget, cell, leave = (i + h + ib + hb).chunk(4, 1)
        new = forget.sigmoid() * old + enter.sigmoid() * cell.tanh()
        return (leave.sigmoid() * new.tanh()).to(cx.dtype), new.to(cx.dtype), cx.new_empty(0)
