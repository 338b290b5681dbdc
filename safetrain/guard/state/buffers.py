"""The modules' buffers before a pass, saved so that they can be checked and put back."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compat import autograd, modes, operators
from safetrain.precision.tree import Slot
from safetrain.runtime.tensors import CASTABLE, to_host

_CHECKED = frozenset({*CASTABLE, torch.float64})  # torch has no norm for 8-bit floats.
# Smaller buffers are copied together in one launch, which also covers writes that no mode sees.
_LARGE = 2**16
_SHORT = 4096  # Elements: as in a bias or a gain, whose copy costs less than its own norm.
# The ids of buffer dicts that have held a mask. Only a hint, which spares a second read.
_with_masks: set[int] = set()
_facts = operator.attrgetter("dtype", "device", "shape", "requires_grad")
_requires_grad, _tensor = operator.attrgetter("requires_grad"), operator.itemgetter(2)


class Grouping:
    """Sorts buffers by how they are copied. It serves again while they keep dtype and shape."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = [slot for slot in slots if not nn.parameter.is_lazy(slot[2])]
        self.unusual: list[Tensor] = []  # Copied one by one.
        self.large: list[Tensor] = []  # Copied only before they are written to.
        self.groups: dict[tuple[torch.dtype, torch.device, int], list[Tensor]] = defaultdict(list)
        self.shapes: dict[int, torch.Size] = {}  # Of the grouped ones, by id.
        for owner, _, tensor in self.slots:
            if tensor is None:
                continue
            if not (type(tensor) is Tensor and _is_plain(tensor)):
                self.unusual.append(tensor)
            elif tensor.numel() > _LARGE and isinstance(owner, dict):  # Not TorchScript's.
                self.large.append(tensor)
            else:
                self.groups[tensor.dtype, tensor.device, tensor.ndim].append(tensor)
                self.shapes[id(tensor)] = tensor.shape
        self._plain = [*itertools.chain(*self.groups.values()), *self.large]
        self._facts = list(map(_facts, self._plain))
        self._columns = list(zip(*self.slots, strict=True)) or [(), (), ()]
        self.checked = [x for x in self.slots if id(x[2]) in self.shapes and x[2].dtype in _CHECKED]

    def is_current(self) -> bool:
        return list(map(_facts, self._plain)) == self._facts

    def rebound(self) -> list[Slot]:
        """The slots that hold another tensor now, or none."""
        owners, names, tensors = self._columns
        try:
            now: list[Any] = list(map(operator.getitem, owners, names))
        except KeyError:
            now = list(map(_get, owners, names))
        return list(itertools.compress(self.slots, map(operator.is_not, now, tensors)))


_NO_BUFFERS = Grouping(())


class Buffers:
    """Every buffer's identity and value: forward code may rebind one, or edit it in place."""

    def __init__(self, slots: Sequence[Slot], grouping: Grouping | None = None) -> None:
        if grouping is None or not grouping.is_current():
            grouping = Grouping(slots) if slots else _NO_BUFFERS
        self._all_slots, self.grouping, self.slots = slots, grouping, grouping.slots
        self._shapes, unusual, large = grouping.shapes, grouping.unusual, grouping.large
        self._singly = {id(each): each.detach().clone() for each in unusual} if unusual else {}
        self._large = dict(zip(map(autograd.storage_id, large), large, strict=True))
        with modes.without_autocast():  # The user's own may be on.
            self._flat = list(map(_end_to_end, grouping.groups.values()))

    def before_write(self, target: Tensor) -> bool:
        """Whether the edit can be undone from here."""
        if self._large and type(target) is Tensor and target.layout is torch.strided:
            buffer = self._large.get(autograd.storage_id(target))
            if buffer is not None and id(buffer) not in self._singly:
                self._singly[id(buffer)] = buffer.detach().clone()
        return self.has_copy(target)

    def has_copy(self, tensor: Tensor) -> bool:
        return id(tensor) in self._shapes or id(tensor) in self._singly

    def present(self) -> Buffers:
        """The same buffers as they are now."""
        now = Buffers([(owner, name, _get(owner, name)) for owner, name, _ in self._all_slots])
        for buffer in self._large.values():
            if id(buffer) in self._singly:
                now.before_write(buffer)
        return now

    def restore(self) -> None:
        for owner, name, tensor in self.slots:
            if _get(owner, name) is not tensor:
                owner[name] = tensor
            if tensor is not None and (saved := self.saved(tensor)) is not tensor:
                _put_back(tensor, saved)

    def small_ones(self) -> Buffers:
        """Without the large ones' copies, so that it can be kept."""
        small = copy.copy(self)
        small._singly = {}
        return small

    def lend(self, earlier: Buffers, note_write: Callable[[Tensor], None]) -> None:
        """Give the small buffers earlier values, until ``restore``.

        A pass around this one has to know, or it would take those for the values to go back to.
        """
        with modes.without_torch_function():
            for _, _, tensor in self.slots:
                if self._shapes.get(id(tensor), 0) == earlier._shapes.get(id(tensor)):
                    note_write(tensor)
                    _put_back(tensor, earlier.saved(tensor))

    def changeable(self) -> list[tuple[Slot, Tensor]]:
        """The floating buffers that a pass may have changed, each with its present tensor."""
        if not (self._singly or self.grouping.rebound()):
            checked = self.grouping.checked
            if not any(map(_requires_grad, tensors := list(map(_tensor, checked)))):
                return list(zip(checked, tensors, strict=True))
        found = []
        for slot in self.slots:
            now = _get(slot[0], slot[1])
            if now is None or now.dtype not in _CHECKED or now.layout is not torch.strided:
                continue
            if now is not slot[2] or id(now) in self._shapes or id(now) in self._singly:
                found.append((slot, now.detach() if now.requires_grad else now))
        return found

    def saved(self, buffer: Tensor | None) -> Tensor:
        """The value that a buffer had, which is empty if there was none."""
        if buffer is None:
            return torch.empty(0)
        key = id(buffer)
        return self._copies[key] if key in self._shapes else self._singly.get(key, buffer)

    @functools.cached_property
    def _copies(self) -> dict[int, Tensor]:
        copies: dict[int, Tensor] = {}
        for group, flat in zip(self.grouping.groups.values(), self._flat, strict=True):
            shapes = [self._shapes[id(tensor)] for tensor in group]
            parts = flat.split([shape.numel() for shape in shapes])
            copies.update(zip(map(id, group), map(Tensor.view, parts, shapes), strict=True))
        return copies


class BufferCheck:
    """Whether a pass has spoilt a buffer. One that was not finite before, as a mask, is exempt."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._found = buffers, buffers.changeable()
        self._now = [now for _, now in self._found]
        self._in_detail = not _with_masks.isdisjoint([id(slot[0]) for slot, _ in self._found])
        self.norms = self._detailed() if self._in_detail else joined_norms(self._now)

    def passes(self, norms: list[float]) -> bool:
        """``norms`` are the values of ``self.norms``."""
        if all(map(math.isfinite, norms)):
            return True
        norms = norms if self._in_detail else to_host(self._detailed())
        now, before = norms[: len(self._now)], norms[len(self._now) :]
        for (slot, _), norm in zip(self._found, before, strict=True):
            if not math.isfinite(norm):
                _with_masks.add(id(slot[0]))
        return not any(map(_is_spoilt, self._now, now, self._before(), before))

    def _before(self) -> list[Tensor]:
        return [self._buffers.saved(slot[2]) for slot, _ in self._found]

    def _detailed(self) -> list[Tensor]:
        return operators.norms(self._now) + operators.norms(self._before())


def joined_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Norms that cover all the numbers. Short fp32 vectors share one, as each costs host time."""
    short: list[Tensor] = []
    rest: list[Tensor] = []
    for tensor in tensors:
        is_short = tensor.ndim == 1 and tensor.dtype is torch.float32 and tensor.numel() <= _SHORT
        (short if is_short else rest).append(tensor)
    if len(short) < 2 or len({tensor.device for tensor in short}) > 1:
        return operators.norms(tensors)
    return operators.norms([torch.cat(short), *rest])


def _is_spoilt(buffer: Tensor, norm: float, before: Tensor, norm_before: float) -> bool:
    if not math.isfinite(norm_before):
        return False
    if not math.isinf(norm):
        return math.isnan(norm)
    # A buffer of a new shape is a cache, perhaps of a mask. And the norm alone may have overflowed.
    return buffer.shape == before.shape and not bool(buffer.isfinite().all())


def _get(owner: dict[str, Tensor | None], name: str) -> Tensor | None:
    return owner[name] if name in owner else None  # noqa: SIM401 - TorchScript's has no get


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return dense and not tensor.requires_grad


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    """One copy of tensors with equally many dimensions, which takes one kernel launch."""
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return torch.cat(tensors if tensors[0].ndim == 1 else list(map(torch.flatten, tensors)))


def _put_back(tensor: Tensor, value: Tensor) -> None:
    """Write through ``.data``: a version bump would invalidate graphs that saved the tensor."""
    if tensor.grad_fn is not None and autograd.base(tensor) is tensor:
        tensor.detach_()
    if tensor.layout is not torch.strided or tensor.shape != value.shape:
        tensor.data = value.clone()
    elif 0 not in tensor.stride():  # Else it cannot have been edited.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(value)
