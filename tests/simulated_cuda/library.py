"""Builds and loads ``device.cpp``, which must happen before torch is imported."""

import collections
import contextlib
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

TOTAL_MEMORY = 2**36
_TORCH = Path(importlib.util.find_spec("torch").origin).parent
_IS_A_CUDA_BUILD = (_TORCH / "lib/libtorch_cuda.so").exists()


def _build():
    source = Path(__file__).with_name("device.cpp")
    flags = ["-std=c++20", "-O2", "-w", "-fno-access-control", "-shared", "-fPIC"]
    flags.append(f"-I{_TORCH}/include")
    recipe = source.read_text() + str(flags) + importlib.metadata.version("torch")
    built = source.parent / "__pycache__" / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")  # Another process may be building it too.
        links = [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib", "-ltorch_cpu", "-lc10"]
        if _IS_A_CUDA_BUILD:
            links += ["-Wl,--no-as-needed", "-ltorch_cuda"]
        subprocess.run(["g++", *flags, source, "-o", partial, *links], check=True)
        partial.replace(built)
    return built


if "torch" in sys.modules:
    raise ImportError("import tests.simulated_cuda before torch")
_library = ctypes.CDLL(str(_build()))
if _IS_A_CUDA_BUILD:
    _library.sim_remove_real_kernels()
_library.sim_install()
live = _library.sim_live
live.restype = ctypes.c_int64
capacity, peak, _asserted = (
    ctypes.c_int64.in_dll(_library, f"sim_{name}") for name in ("capacity", "peak", "asserted")
)
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
_observers = [None]  # That of `observe`, and then the open counters.


def report(kind, operator, count=1):
    for observer in filter(None, _observers):
        observer(kind, operator, count)


_report = _Observer(lambda kind, operator, count: report(kind.decode(), operator.decode(), count))


def observe(function):
    """Has ``function(kind, operator, count)`` called for all that the devices do, or None."""
    _observers[0] = function
    _connect()


def _connect():
    pointer = ctypes.cast(_report, ctypes.c_void_p).value if any(_observers) else None
    ctypes.c_void_p.in_dll(_library, "sim_observer").value = pointer


@contextlib.contextmanager
def counting():
    """Counters of "launch", "sync", "h2d" and "d2h", each by operator."""
    counts = collections.defaultdict(collections.Counter)
    _observers.append(lambda kind, operator, count: counts[kind].update({operator: count}))
    _connect()
    try:
        yield counts
    finally:
        _observers.pop()
        _connect()


@contextlib.contextmanager
def unobserved():
    observers, _observers[:] = list(_observers), [None]
    _connect()
    try:
        yield
    finally:
        _observers[:] = observers
        _connect()


def reset():
    """Makes the devices usable after an assert. A real one needs a new process."""
    _asserted.value = 0
