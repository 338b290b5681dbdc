"""Which devices have 16-bit arithmetic."""

import contextlib
from collections.abc import Iterator

import torch

from safetrain.precision.casting import HALF

# Instructions that oneDNN's kernels need. Its own test is of no use here: that also accepts
# plain AVX-512, on which it emulates bf16 at a fraction of fp32's speed.
_CPU_FEATURES = {
    torch.float16: ("amx_fp16", "avx512_fp16"),
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
}


def _cpu_has(dtype: torch.dtype) -> bool:
    capabilities = torch.cpu.get_capabilities()
    capable = any(capabilities.get(feature) for feature in _CPU_FEATURES[dtype])
    return capable and torch.backends.mkldnn.is_available()


# Plain data, so that torch.compile can read it and recompiles when it changes.
_native = {("cpu", dtype): _cpu_has(dtype) for dtype in HALF}


def has_native(device_type: str, dtype: torch.dtype) -> bool:
    """Whether torch's own kernels for ``dtype`` are fast there. Every accelerator's are."""
    return _native.get((device_type, dtype), True)


@contextlib.contextmanager
def forced(*, native: bool, device_type: str = "cpu") -> Iterator[None]:
    """Use the native or the widened kernels whatever the hardware, for tests and benchmarks."""
    before = dict(_native)
    _native.update({(device_type, dtype): native for dtype in HALF})
    try:
        yield
    finally:
        _native.clear()
        _native.update(before)
