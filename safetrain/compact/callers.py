"""The user's line that has reached a weight, and messages about what it loses."""

from __future__ import annotations

import dis
import functools
import inspect
import logging
import sysconfig
import traceback
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import autograd, modes
from safetrain.runtime.wording import Wording

logger = logging.getLogger("safetrain")
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_said: set[tuple[str, str]] = set()
# Each guarded model's wording, by the tree that lists its `parameters`.
models: weakref.WeakKeyDictionary[Any, Wording] = weakref.WeakKeyDictionary()


def package() -> str:
    """The innermost caller's. torch and this package only pass calls on."""
    return next((_package(each) for each in _frames() if _package(each) != "torch"), "")


def line() -> str:
    """The innermost that is in no library, if there is one."""
    frames = [each for each in _frames() if _package(each) != "safetrain"]
    own = (x for x in frames if not x.f_code.co_filename.startswith((*_INSTALLED, "<frozen")))
    frame = next(own, frames[0] if frames else None)
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(text: str, weights: Iterable[Tensor], where: str = "") -> None:
    """Once for each line, which by default is the running one."""
    if (key := (where or line(), text)) not in _said:
        _said.add(key)
        logger.warning("%s: %s", key[0], about(weights, text))


def about(weights: Iterable[Tensor], text: str) -> str:
    """With the name of the model that has the memory of any of these."""
    with modes.without_torch_function():
        storages = set(map(autograd.storage_id, weights))
        for tree, wording in list(models.items()):
            dense = (x for x in tree.parameters.values() if x.layout is torch.strided)
            if not storages.isdisjoint(map(autograd.storage_id, dense)):
                return wording.about(text)
    return text


def means_to_round() -> bool:
    """Whether a cast spells out ``bfloat16``, or is followed by ``.float()``.

    Only the code tells these from ``to(weight.dtype)``, which on an fp32 model rounds nothing.
    """
    frame = next(_frames())
    return _package(frame) != "torch" and _rounds(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _rounds(code: CodeType, call: int) -> bool:
    loads = [each for each in dis.get_instructions(code) if each.opname.startswith("LOAD_")]
    before = [x.argval for x in loads if x.offset < call and isinstance(x.argval, str)]
    after = [x.argval if x.opname in _ATTRIBUTES else "" for x in loads if x.offset > call]
    return before[-1:] == ["bfloat16"] or after[:1] in (["float"], ["double"])


def _frames() -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__package__") != __package__:
            yield frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
