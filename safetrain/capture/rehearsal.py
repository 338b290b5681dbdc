"""Finds what a graph cannot hold before capturing, as a failed capture breaks CUDA's generator."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, cuda

from safetrain.compat import autograd
from safetrain.precision.mode import Observer
from safetrain.runtime import sources

_WARNING = "called a synchronizing CUDA operation"
_WAITS = "waits for the device, to read a tensor or to copy one from the CPU"


class Refusal(Exception):
    """Why a step has to run eagerly, and the line that is the cause, if one is."""

    def __init__(self, reason: str, line: str | None = None, *, is_routine: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.line, self.is_routine = reason, line, is_routine


class Obstacles(Observer):
    """Watches one eager pass, whose backward runs on the same thread."""

    def __init__(self) -> None:
        self._found: list[Refusal] = []
        self._thread, self._depth = threading.current_thread(), 0
        self._rewound_to: Tensor | None = None

    def before_collective(self) -> None:
        self._note("talks to other ranks")
        raise self._found[0]  # At once, since the others may not be rehearsing.

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        # In backward it is a reentrant checkpoint, whose gradients the pass collects.
        if accumulates and autograd.running_backward() is None:
            self._note("calls backward() itself")
        return run()

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Raises a ``Refusal`` for the first obstacle in the block."""
        self._depth, streams = len(traceback.extract_stack()) - 2, _host_streams()
        stand_ins = _in_torch_cuda(
            synchronize=lambda device=None: self._note(_WAITS),  # The debug mode passes over it.
            is_current_stream_capturing=lambda: True,  # Libraries then leave their reads out.
            set_rng_state=self._set_rng_state,
            manual_seed=lambda seed: self._note("seeds the device's generator"),
            manual_seed_all=lambda seed: self._note("seeds the device's generator"),
        )
        with warnings.catch_warnings(action="always"), _warning_of_waits(), stand_ins:
            warnings.showwarning = self._hear
            yield
        self._note_draws_after_a_rewind()
        if self._found:
            raise self._found[0]
        if _host_streams() != streams:
            raise Refusal("it draws random numbers on the CPU; draw them on the device")

    def _hear(self, message: Any, category: Any, filename: str, *_: Any, **__: Any) -> None:
        """Any other warning has been shown by the passes before."""
        if _WARNING in str(message):
            self._note(_WAITS, filename)

    def _set_rng_state(self, state: Tensor, device: Any = "cuda") -> None:
        self._note_draws_after_a_rewind()
        if not torch.equal(state, cuda.get_rng_state(device)):
            self._rewound_to = state
        cuda.random.set_rng_state(state, device)

    def _note_draws_after_a_rewind(self) -> None:
        """A graph would draw on, so a checkpoint's second run would have other dropout masks."""
        state, self._rewound_to = self._rewound_to, None
        if state is not None and not torch.equal(state, cuda.get_rng_state()):
            reason = "it draws the same random numbers again, as a checkpoint around dropout does"
            self._found.append(Refusal(reason))

    def _note(self, what: str, file: str | None = None) -> None:
        if not self._found and threading.current_thread() is self._thread:  # Not a loader's.
            stack = traceback.extract_stack()[self._depth :]
            while file and stack and stack[-1].filename != file:  # Those that brought the warning.
                stack.pop()
            line = sources.line_in(stack)
            self._found.append(Refusal(f"{'this line' if line else 'it'} {what}", line))


@contextlib.contextmanager
def _warning_of_waits() -> Iterator[None]:
    level = cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # That the debug mode is a prototype.
            cuda.set_sync_debug_mode("warn")
        yield
    finally:
        cuda.set_sync_debug_mode(level)


@contextlib.contextmanager
def _in_torch_cuda(**functions: Callable[..., Any]) -> Iterator[None]:
    originals = {name: vars(cuda)[name] for name in functions}
    try:
        vars(cuda).update(functions)
        yield
    finally:
        vars(cuda).update(originals)


def _host_streams() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy.random")
    of_numpy = pickle.dumps(numpy.get_state(legacy=False)) if numpy else None
    return torch.get_rng_state().tolist(), random.getstate(), of_numpy
