"""The global random streams, saved so that a replay draws the same numbers."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch


class RandomStreams:
    """The state of torch's, Python's and NumPy's global generators."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators += torch.cuda.default_generators
        self._torch = [generator.get_state() for generator in self._generators]
        self._device = device
        self._accelerator = self._other_accelerator()
        if self._accelerator:
            self._torch.append(self._accelerator.get_rng_state(device))
        self._python = random.getstate()
        self._numpy = sys.modules.get("numpy.random")
        self._numpy_state = self._numpy.get_state(legacy=False) if self._numpy else None

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._torch, strict=False):
            generator.set_state(state)
        if self._accelerator:
            self._accelerator.set_rng_state(self._torch[-1], self._device)
        random.setstate(self._python)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)

    def reseed(self) -> None:
        """Move torch's streams elsewhere, as a function of where they are."""
        seed = int(torch.randint(2**31, ()))
        for generator in self._generators:
            generator.manual_seed(seed)
        if self._accelerator:
            self._accelerator.manual_seed(seed)

    def torch_has_advanced(self) -> bool:
        now = RandomStreams(self._device)._torch
        return not all(map(torch.equal, now, self._torch))

    def _other_accelerator(self) -> Any:
        known = self._device.type in ("cpu", "cuda", "meta")
        return None if known else torch.get_device_module(self._device)
