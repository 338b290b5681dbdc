"""The global random streams of torch, NumPy and Python: seeding, saving and setting aside."""

import contextlib
import hashlib
import importlib
import random
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from safetrain.compat import cpython

Item = TypeVar("Item")
CPU = torch.device("cpu")
_TWISTER_BYTES = 4 * (624 + 1)  # Its words, and the position among them.
_latest: dict[str, tuple[Any, Any]] = {}  # By stream: its memory, and its state as listed.


def seed_plainly(seed: int) -> None:
    """Seed as a plain script would, so that the same seed builds the same model."""
    torch.manual_seed(seed % 2**64)
    importlib.import_module("numpy.random").seed(seed % 2**32)
    random.seed(seed)


def derive_seeds(*key: object) -> tuple[int, ...]:
    """Three unrelated 32-bit seeds for a key such as ``(seed, "sample", epoch, position)``."""
    return struct.unpack("<3I", hashlib.blake2b(repr(key).encode(), digest_size=12).digest())


def reseed(*key: object, device: torch.device = CPU) -> None:
    """Seed the host's streams, and that of ``device``, from a key."""
    # All three are Mersenne Twisters, so one seed would make them draw related numbers.
    for_torch, for_numpy, for_python = derive_seeds(*key)
    torch.default_generator.manual_seed(for_torch)
    importlib.import_module("numpy.random").seed(for_numpy)
    random.seed(for_python)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(for_torch)


def capture(device: torch.device = CPU) -> dict[str, Any]:
    """The streams' states."""
    state = {"torch": torch.default_generator.get_state(), "python": _python_state()}
    if numpy := sys.modules.get("numpy.random"):  # Else nothing can have drawn from it.
        state["numpy"] = _numpy_state(numpy)
    if device.type not in ("cpu", "meta"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def position() -> tuple[object, ...]:
    """A value that changes when Python's or NumPy's global stream is drawn from."""
    numpy = sys.modules.get("numpy.random")
    return cpython.random_state(), numpy and _numpy_state(numpy)["state"].get("pos")


def _python_state() -> Any:
    """Listing it takes ten times as long as seeing that nothing has been drawn."""
    raw, latest = cpython.random_state(), _latest.get("python")
    if latest is None or latest[0] != raw:
        latest = raw, random.getstate()
        if cpython.random_state() == raw:  # Else another thread has drawn meanwhile.
            _latest["python"] = latest
    return latest[1]


def _numpy_state(numpy: Any) -> dict[str, Any]:
    """NumPy takes 0.2 ms to list it, so the latest is used again if nothing has been drawn."""
    generator = numpy.get_bit_generator()
    if type(generator) is not numpy.MT19937:
        return numpy.get_state(legacy=False)
    raw = cpython.bytes_at(generator.ctypes.state_address, _TWISTER_BYTES)
    latest = _latest.get("numpy")
    # A spare normal is drawn without the generator.
    if latest is None or latest[0] != raw or latest[1]["has_gauss"]:
        latest = _latest["numpy"] = raw, numpy.get_state(legacy=False)
    return latest[1]


def restore(state: dict[str, Any], device: torch.device = CPU) -> None:
    """Put back what ``capture`` returned, perhaps on another kind of device."""
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        importlib.import_module("numpy.random").set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def set_aside(device: torch.device = CPU) -> Iterator[None]:
    """Undo, on leaving, whatever the block drew or seeded."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)


def iterate(items: Iterable[Item], *key: object, device: torch.device = CPU) -> Iterator[Item]:
    """``items``, drawn on streams of their own, so that a replay yields the same items."""
    with set_aside(device):
        reseed(*key, device=device)
        iterator = iter(items)
        state = capture(device)
    while True:
        with set_aside(device):
            restore(state, device)
            try:
                item = next(iterator)
            except StopIteration:
                return
            state = capture(device)
        yield item
