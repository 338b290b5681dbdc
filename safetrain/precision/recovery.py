"""Leaves the thread as plain PyTorch would after an exception, wherever that has struck.

Ctrl-C can arrive between any two lines, also those of a ``finally`` clause. So an entry point notes
the thread's state, and puts it back itself.
"""

from __future__ import annotations

import torch

from safetrain.compat import autograd, compiler, distributions, modes, tf32
from safetrain.precision import compiled
from safetrain.precision.engine import Engine
from safetrain.precision.mode import thread
from safetrain.precision.scope import capturing
from safetrain.runtime.frames import clear_own_frames


class Recovery:
    """A context manager, to stand outermost."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._modes, device = engine, modes.stack(), engine.setup.device
        self._is_outermost, self._interception = engine.active_mode() is None, modes.interception()
        self._autocast = device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        self._flags = torch.is_autocast_cache_enabled(), torch.is_grad_enabled()
        self._variables = compiled.running.get(), capturing.get(), thread.resting
        self._saving, self._stance = autograd.saved_tensor_hooks(), compiler.stance()
        self._validates = distributions.validates(torch.distributions.Distribution)

    def __enter__(self) -> Recovery:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.recover(error)

    def recover(self, error: BaseException) -> None:
        clear_own_frames(error)  # First, as that ends the context managers that were left open.
        if isinstance(error, Exception):
            return
        modes.set_stack(self._modes)
        modes.set_interception(self._interception)  # Python 3.14 may leave a block never exited.
        device, is_on, dtype = self._autocast
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self._flags[0])
        torch.set_grad_enabled(self._flags[1])
        compiled.running.set(self._variables[0])
        capturing.set(self._variables[1])
        thread.resting = self._variables[2]
        autograd.pop_saved_tensor_hooks_to(self._saving)
        compiler.restore_stance(self._stance)
        torch.distributions.Distribution.set_default_validate_args(self._validates)
        if self._is_outermost:
            self._engine.scopes.remove_all()
            self._engine.setup.weights.invalidate()
            tf32.release_all()
