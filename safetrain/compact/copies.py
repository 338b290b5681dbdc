"""Finds the 16-bit copies of weights that train, so that an average in one can move.

Such a copy shares nothing with the weights, and an update such as ``mean.mul_(0.999)`` shows no
operator both. So it is known by its shape and its values.
"""

from __future__ import annotations

import gc
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain.compact import callers, pending, traced
from safetrain.compact.masters import is_rounded
from safetrain.compat import autograd, modes
from safetrain.runtime.tensors import HALF, sample, tensors_in
from safetrain.runtime.weak_tables import weak_table

CLASSES: dict[type, type[Tensor]] = {}  # What a copy becomes. `tensors` defines them.
_trained = weak_table()  # The 16-bit weights that have trained, and may be fp32 by now.
_adopted = weak_table()  # Their copies, each with its dtype.
_searched: set[str] = set()  # The user's lines on which a search has found none.


def adopt_copies(weights: Collection[Tensor]) -> None:
    """These weights are about to train, so their plain 16-bit copies keep low bits from now on.

    A copy takes no more memory until it is edited, and its own model computes as before.
    """
    note_trained(weights)
    _searched.clear()
    _adopt(weights)


def note_trained(weights: Collection[Tensor]) -> None:
    _trained.update(dict.fromkeys(weights))


def adopt_later_ones(operands: list[Tensor]) -> None:
    """A line that blends weights with plain 16-bit values, or casts a blend, may be an average."""
    is_due = _trained and (line := callers.line()) not in _searched
    if is_due and _adopt(list(_trained)) <= set(map(autograd.storage_id, operands)):
        _searched.add(line)


def convert(copy: Tensor) -> None:
    """From now on it keeps low bits, beginning with any that wait for it. Subclasses are off."""
    traced.install()
    _adopted[copy], copy.__class__ = copy.dtype, CLASSES[type(copy)]
    pending.claim(copy)


def was_widened(weight: Tensor) -> bool:
    return weight in _trained and weight.dtype is torch.float32


def any_in(dtype: torch.dtype) -> bool:
    return dtype in _adopted.values()


def _adopt(weights: Collection[Tensor]) -> set[int]:
    """Returns the copies' storages. What a pass has made plain is no copy."""
    with modes.without_torch_function(), torch.no_grad():
        found = [each for each in find(weights) if not is_rounded(each)]
        for each in found:
            convert(each)
        return set(map(autograd.storage_id, found))


def find(weights: Collection[Tensor]) -> Iterator[Tensor]:
    """Tensors that are near a weight, and buffers that are ready for one. Subclasses are off."""
    by_shape = defaultdict(list)
    for each in filter(_is_dense, weights):
        by_shape[each.shape].append(each)
    found = [each for each in _candidates(weights) if each.shape in by_shape] if by_shape else []
    # What `empty_like` leaves may be anything, but then there is one for each weight.
    bare = Counter(each.shape for each in found if type(each) is Tensor)
    is_full_set = all(bare[shape] >= len(alike) for shape, alike in by_shape.items())
    is_full_set &= len(weights) > 1
    samples: dict[torch.Size, Tensor] = {}
    for each in found:
        if each.shape not in samples:
            samples[each.shape] = torch.stack(list(map(_sample, by_shape[each.shape])))
        ours, theirs = samples[each.shape], _sample(each)
        # A copy is 0 norms from its weight, and unrelated values are over 1.
        is_near = ((theirs - ours).norm(dim=1) <= ours.norm(dim=1) / 2).any()
        is_buffer = type(each) is Tensor and (is_full_set or not theirs.any())
        if is_near or is_buffer or pending.is_awaited(each):  # A resumed one may lag far behind.
            yield each


def _candidates(weights: Collection[Tensor]) -> Iterator[Tensor]:
    """Not the weights' own memory, a gradient, an optimizer's state, or what is being trained."""
    kinds = set(_subclasses(Optimizer))
    wanted = {Tensor, nn.Parameter, *kinds}
    found = [each for each in gc.get_objects() if type(each) in wanted]
    states = [list(vars(x).get("state", {}).values()) for x in found if type(x) in kinds]
    halves = [each for each in found if type(each) not in kinds and each.dtype in HALF]
    leaves = [each for each in halves if each.is_leaf and _is_dense(each)]
    gradients = [each.grad for each in (*leaves, *weights) if each.grad is not None]
    taken = filter(_is_dense, (*weights, *gradients, *tensors_in(states)))
    storages = set(map(autograd.storage_id, taken))
    return (x for x in leaves if x.grad is None and autograd.storage_id(x) not in storages)


def _subclasses(kind: type[Optimizer]) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield from (each, *_subclasses(each))


def _is_dense(tensor: Tensor) -> bool:
    """With memory of its own, which FSDP may have freed, and a ``torch.func`` transform lacks."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    try:
        return tensor.data_ptr() != 0 and tensor.untyped_storage().size() > 0
    except RuntimeError:
        return False


def _sample(tensor: Tensor) -> Tensor:
    return sample(tensor).cpu()
