"""Triton kernels inside autograd functions. On a CPU, stand-ins have their ways."""

import ctypes
import importlib

import torch
from torch import nn

from tests.probes.training import Setup


class CompilationError(Exception):
    """Like Triton's, it is no RuntimeError."""


class StandIns:
    @staticmethod
    def dot(x, w):
        if x.dtype != w.dtype:
            raise CompilationError("Both operands must be same dtype")
        return x.mm(w).to(x.dtype)

    @staticmethod
    def twice(x):
        return 2 * x

    @staticmethod
    def count(x):
        ctypes.c_float.from_address(x.data_ptr()).value += 1  # No version counter moves.


def _kernels(x):
    return importlib.import_module("tests.probes.triton_kernels") if x.is_cuda else StandIns


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _kernels(x).twice(x.contiguous())

    @staticmethod
    def backward(ctx, gradient):
        return _kernels(gradient).twice(gradient.contiguous())


class Dot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return _kernels(x).dot(x, w)

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.T, x.T @ gradient


class Custom(nn.Module):
    def __init__(self, *, dot=False, counts=False):
        super().__init__()
        self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 16)
        self.w, self.dot, self.counts = nn.Parameter(torch.randn(64, 64) / 8), dot, counts
        self.register_buffer("bank", torch.zeros(2**17))

    def forward(self, x):
        x = self.a(x)
        if self.counts:
            _kernels(x).count(self.bank)
        return self.b(Dot.apply(x, self.w) if self.dot else Twice.apply(x))


def triton_function(probe):
    data = probe.regression()
    _kernels(data(0)[0])  # Without Triton, the probe ends here.
    probe.compare("elementwise", Setup(Custom, data))
    probe.compare("tl.dot", Setup(lambda: Custom(dot=True), data), allowed=["promoted"])
    runs = probe.compare("writes a large buffer", Setup(lambda: Custom(counts=True), data))
    counts = {door: int(run.model.bank[0]) for door, run in runs.items()}
    probe.note(f"the kernel's writes after 8 steps: {counts}", fault=set(counts.values()) != {8})


PROBES = (triton_function,)
