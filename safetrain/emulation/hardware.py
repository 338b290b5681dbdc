"""Which devices have 16-bit arithmetic."""

import contextlib
from collections.abc import Iterator

import torch

from safetrain.runtime.tensors import HALF

# Instructions that oneDNN's kernels need. Its own test is of no use here: that also accepts
# plain AVX-512, on which it emulates bf16 at a fraction of fp32's speed, and AVX512-FP16, on which
# a convolution's weight gradient takes a reference kernel and 100 times fp32's time.
_CPU_FEATURES = {
    torch.float16: ("amx_fp16",),
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
}


def _cpu_has(dtype: torch.dtype) -> bool:
    capabilities = torch.cpu.get_capabilities()
    capable = any(capabilities.get(feature) for feature in _CPU_FEATURES[dtype])
    return capable and torch.backends.mkldnn.is_available()


# Plain data, so that torch.compile can read it and recompiles when it changes.
_native = {("cpu", dtype): _cpu_has(dtype) for dtype in HALF}

# On operands of up to this many elements, even torch's slow kernel costs less than the Python
# that widens them. Not so in bf16, which pays for setting up oneDNN's emulation.
tiny_sizes = {torch.float16: 1024, torch.bfloat16: -1}


def has_native(device_type: str, dtype: torch.dtype) -> bool:
    """Whether torch's own kernels for ``dtype`` are fast there. Every accelerator's are."""
    return _native.get((device_type, dtype), True)


@contextlib.contextmanager
def forced(*, native: bool, device_type: str = "cpu") -> Iterator[None]:
    """Use native or widened kernels whatever the hardware and sizes, for tests and benchmarks."""
    native_before, sizes_before = dict(_native), dict(tiny_sizes)
    _native.update({(device_type, dtype): native for dtype in HALF})
    tiny_sizes.update(dict.fromkeys(HALF, -1))
    try:
        yield
    finally:
        _native.clear()
        _native.update(native_before)
        tiny_sizes.update(sizes_before)
