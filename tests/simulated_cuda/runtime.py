"""``torch.cuda`` for the simulated devices. They share one memory, which has no cache."""

import atexit
import time
import types
import warnings

import torch
from torch import cuda

from tests.simulated_cuda import library

PROPERTIES = types.SimpleNamespace(
    name="simulated", major=8, minor=0, multi_processor_count=108, total_memory=library.TOTAL_MEMORY
)
_deepcopy = torch.Tensor.__deepcopy__


def install():
    cuda._initialized = True
    cuda.default_generators = (torch.Generator(), torch.Generator())
    for index, generator in enumerate(cuda.default_generators):
        torch.ops.simcuda.use_generator(index, generator)
    # The compiler wants each of these to be a function of its own.
    cuda.is_available = lambda: True
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.device_count = cuda.random.device_count = lambda: 2
    cuda.current_device = lambda: torch.accelerator.current_device_index()
    cuda.random.current_device = cuda.current_device
    cuda.set_device = lambda device: torch.accelerator.set_device_index(device)
    cuda._exchange_device = _exchange_device
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)
    cuda.synchronize = lambda device=None: None
    cuda._get_device_properties = lambda index: PROPERTIES
    cuda.set_sync_debug_mode = _set_sync_debug_mode
    cuda.get_sync_debug_mode = lambda: 0
    torch._C._has_cudnn = False

    cuda.empty_cache = lambda: None
    cuda.memory_allocated = lambda device=None: library.live()
    cuda.max_memory_allocated = lambda device=None: library.peak.value
    cuda.max_memory_reserved = lambda device=None: library.peak.value
    cuda.reset_peak_memory_stats = _reset_peak
    cuda.set_per_process_memory_fraction = _set_memory_fraction

    torch.Tensor.__deepcopy__ = _copy_by_cloning
    torch.serialization.register_package(0, lambda storage: None, _load_storage)
    _compile_without_triton()
    # A device's thread frees the last backward pass late, and aborts if Python has ended by then.
    atexit.register(time.sleep, 0.2)


def _compile_without_triton():
    if hasattr(torch.compiler, "set_default_backend"):
        torch.compiler.set_default_backend("aot_eager")
    else:  # Before torch 2.13.
        torch.compile.__kwdefaults__["backend"] = "aot_eager"
        torch.compiler.get_default_backend = lambda: "aot_eager"


def _exchange_device(index):
    before = torch.accelerator.current_device_index()
    if index >= 0:
        torch.accelerator.set_device_index(index)
    return before


def _set_sync_debug_mode(mode):
    def warn(kind, operator, count):
        if kind == "sync":
            for _ in range(count):
                warnings.warn("called a synchronizing CUDA operation", stacklevel=4)

    library.observe(warn if mode in ("warn", 1) else None)


def _reset_peak(device=None):
    library.peak.value = library.live()


def _set_memory_fraction(fraction, device=None):
    library.capacity.value = int(fraction * library.TOTAL_MEMORY)


def _load_storage(storage, location):
    """The CPU build cannot make a bare CUDA storage."""
    if not location.startswith("cuda"):
        return None
    on_host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return on_host.to(location).untyped_storage()


def _copy_by_cloning(self, memo):
    """Likewise."""
    if not self.is_cuda:
        return _deepcopy(self, memo)
    return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))
