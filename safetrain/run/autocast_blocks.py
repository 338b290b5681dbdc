"""Takes over a script's ``torch.autocast`` blocks, so that they choose a dtype for its models."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch

from safetrain.compat import autograd, compiler
from safetrain.precision import compiled
from safetrain.precision.mode import active_mode
from safetrain.runtime.tensors import HALF, Function
from safetrain.wrapping import autocasts


@dataclasses.dataclass
class Script:
    """The 16-bit blocks that a script has opened: how many, and the latest one's dtype."""

    blocks: int = 0
    dtype: torch.dtype | None = None


class _Thread(threading.local):  # Unlike a context variable, the compiler can read it.
    def __init__(self) -> None:
        self.is_plain = False  # Whether this code is inside a call that is left to plain PyTorch.
        self.outer: list[bool] = []  # What that was before each open block.


script, thread = Script(), _Thread()


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Leave the modules that a block of code calls alone, unless it opens a 16-bit block."""
    before, thread.is_plain = thread.is_plain, True
    try:
        yield
    finally:
        thread.is_plain = before


def in_16_bit_block() -> bool:
    return autocasts.asked.get()[-1] in HALF


def take_over(*, converts: bool = False) -> None:
    """From now on, a 16-bit block chooses the models' dtype, and runs the code between in fp32.

    If it ``converts``, it does what torch's does, and is only noted.
    """
    create, enter, leave = (vars(torch.autocast)[f"__{x}__"] for x in ("init", "enter", "exit"))
    signature = inspect.signature(create)

    @functools.wraps(create)
    def created(block: torch.autocast, *args: Any, **kwargs: Any) -> None:
        create(block, *args, **kwargs)
        # torch also switches off a block for a device that is absent, which says nothing.
        enabled = signature.bind(block, *args, **kwargs).arguments.get("enabled", True)
        vars(block)["_switched_off"] = not enabled

    def entered(block: torch.autocast) -> Any:
        result, device, asked = enter(block), block.device, autocasts.asked.get()[-1]
        thread.outer.append(thread.is_plain)
        if active_mode() is None and compiled.running.get() is None:
            if not torch.is_autocast_enabled(device):
                if vars(block).get("_switched_off") and autograd.running_backward() is None:
                    asked = torch.float32
            elif (dtype := torch.get_autocast_dtype(device)) in HALF:
                asked = script.dtype = dtype
                script.blocks += 1
                thread.is_plain = False
                if not converts:
                    torch.set_autocast_dtype(device, torch.float32)  # It still reconciles operands.
        autocasts.asked.set((*autocasts.asked.get(), asked))
        return result

    def left(block: torch.autocast, *exception: Any) -> Any:
        autocasts.asked.set(autocasts.asked.get()[:-1] or (None,))
        thread.is_plain = thread.outer.pop() if thread.outer else False
        return leave(block, *exception)

    methods: dict[str, Function] = {"__init__": created, "__enter__": entered, "__exit__": left}
    for name, method in methods.items():
        setattr(torch.autocast, name, compiler.never_compile_alone(method))
