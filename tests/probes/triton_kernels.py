"""The kernels of ``extensions.py``. Importing this needs Triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def _dot(x, w, out, N: tl.constexpr):
    i = tl.arange(0, N)
    square = i[:, None] * N + i[None, :]
    rows = tl.program_id(0) * N * N + square
    tl.store(out + rows, tl.dot(tl.load(x + rows), tl.load(w + square)).to(out.dtype.element_ty))


@triton.jit
def _twice(x, out, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, (2 * tl.load(x + i).to(tl.float32)).to(out.dtype.element_ty))


@triton.jit
def _count(x):
    tl.store(x, tl.load(x) + 1)


def dot(x, w):
    _dot[(len(x) // 64,)](x, w, out := torch.empty_like(x), 64)
    return out


def twice(x):
    _twice[(x.numel() // 64,)](x, out := torch.empty_like(x), 64)
    return out


def count(x):
    _count[(1,)](x)
