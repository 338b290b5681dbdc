"""Makes a model's parameters compact, and plain again."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel

from safetrain.compact import (
    bits,
    callers,
    copies,
    exporting,
    gradients,
    optimizers,
    pending,
    traced,
)
from safetrain.compact.masters import is_compact, is_rounded
from safetrain.compact.tensors import COMPACT, ORDINARY, CompactParameter, CopiedTensor
from safetrain.compat import collectives, modes
from safetrain.compat.modules import own_parameters
from safetrain.compat.replicas import rebuild_reducers
from safetrain.errors import ConfigError
from safetrain.runtime.tensors import CASTABLE, HALF

_BF16 = torch.bfloat16
_plain_copy = nn.Parameter.__deepcopy__


def make_compact(parameters: Iterable[Tensor], *, trains: bool = False) -> None:
    """Store the trainable ones in bf16. Frozen bf16 ones get low bits only if they are edited."""
    _install()
    # By address and layout, so that parameters that share their memory go on doing so.
    converted: dict[tuple[Any, ...], Tensor] = {}
    changed = []
    with modes.without_torch_function():
        for each in parameters:
            dtype = each.dtype
            if not (is_rounded(each) or (type(each) is CompactParameter and dtype is _BF16)):
                _adopt(each, converted)
                changed += [each] if each.dtype is not dtype else []
            if each.requires_grad and is_compact(each):
                gradients.sum_exactly(each)
                if trains:
                    bits.make_room(each)
    rebuild_reducers(changed)


def expect_compact_models() -> None:
    """Every model will be compact from its first call, before which a script may resume it."""
    _install()
    optimizers.adopters[:] = [make_compact]
    setattr(nn.Parameter, "__deepcopy__", _compact_copy)  # noqa: B010


def _compact_copy(parameter: nn.Parameter, memo: dict[int, Any]) -> Tensor:
    """A script copies its bf16 model for an average of the weights, and may never call the copy."""
    copy: Tensor = _plain_copy(parameter, memo)
    if type(copy) is nn.Parameter and copy.dtype is _BF16 and copy.layout is torch.strided:
        copy.__class__ = CompactParameter
    return copy


@functools.cache
def _install() -> None:
    collectives.reveal()
    optimizers.install()
    traced.install()
    exporting.install()
    register_module_module_registration_hook(_before_ddp)
    register_module_parameter_registration_hook(_before_replacing)


def _before_replacing(module: nn.Module, name: str, new: nn.Parameter | None) -> None:
    """After ``load_state_dict(assign=True)``, an optimizer's low bits need somewhere to go."""
    old = own_parameters(module).get(name)
    is_plain = type(new) is nn.Parameter and new.dtype is _BF16 and new.layout is torch.strided
    if new is not None and is_plain and type(old) is CompactParameter and not is_rounded(new):
        with modes.without_torch_function():
            _adopt(new, {})


def _before_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP starts each rank from the first one's weights, but copies only their high halves."""
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    for adopt in optimizers.adopters:
        adopt(child.parameters())
    ignored = parent.parameters_to_ignore
    with modes.without_torch_function():
        for key, each in child.named_parameters():
            if is_compact(each) and each.requires_grad and key not in ignored:
                low = bits.make_room(each)
                sent = low.contiguous().view(-1)
                dist.broadcast(sent.view(torch.uint8), group=parent.process_group, group_src=0)
                low.copy_(sent.view_as(low))


def _adopt(parameter: Tensor, converted: dict[tuple[Any, ...], Tensor]) -> None:
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return
    if type(parameter) not in ORDINARY or parameter.layout is not torch.strided:
        if parameter.requires_grad:
            raise ConfigError(
                f'weights="compact" cannot store a trainable {type(parameter).__name__}, such as a '
                'quantised or a sparse weight; freeze it, or use weights="fp32"'
            )
        return
    if not isinstance(parameter, nn.Parameter):  # As `functional_call` puts in a parameter's place.
        return
    _claim_bits(parameter)
    is_due = (
        parameter.requires_grad and parameter.dtype in CASTABLE and parameter.dtype is not _BF16
    )
    if is_due and not (parameter.dtype is torch.float32 and _is_shared(parameter)):
        place = parameter.device, parameter.data_ptr(), parameter.shape, parameter.stride()
        if place not in converted or not parameter.numel():
            with torch.inference_mode(False):
                converted[place] = bits.narrowed(bits.master(parameter.detach()))
        _replace_data(parameter, converted[place])
    parameter.__class__ = CompactParameter if parameter.dtype is _BF16 else nn.Parameter


def _claim_bits(parameter: Tensor) -> None:
    pending.claim(parameter)
    if parameter.requires_grad:
        pending.report_loss(parameter, parameter)


def make_plain(parameters: Iterable[Tensor]) -> None:
    """A compact parameter becomes its fp32 master, unless it is frozen and bf16 holds it."""
    compact = [each for each in parameters if type(each) in COMPACT]
    trained = {id(p) for p in compact if p.requires_grad and not isinstance(p, CopiedTensor)}
    for each in compact:
        each.__class__ = nn.Parameter
        gradients.sum_plainly(each)
    narrow = (each for each in compact if each.dtype in HALF)
    widen([each for each in narrow if id(each) in trained or bits.low_of(each) is not None])


def widen(parameters: Collection[Tensor]) -> None:
    """Store 16-bit parameters in fp32, with any low bits that they have."""
    exporting.install()
    copies.note_trained(parameters)
    for each in parameters:
        if type(each) in COMPACT:
            each.__class__ = nn.Parameter
        with torch.inference_mode(False):
            if is_ordinary := type(each) is nn.Parameter and each.layout is torch.strided:
                _claim_bits(each)
            low = bits.low_of(each) if is_ordinary else None
            _replace_data(each, bits.join(each.data, low))
    rebuild_reducers(parameters)


def _is_shared(parameter: Tensor) -> bool:
    """With other processes, as in Hogwild. torch says so of every CUDA tensor."""
    is_dense = type(parameter) in ORDINARY and parameter.layout is torch.strided
    return is_dense and parameter.is_cpu and parameter.is_shared()


def _replace_data(parameter: Tensor, data: Tensor) -> None:
    if _is_shared(parameter):
        callers.warn(
            "16-bit weights leave shared memory to get their masters, so other processes will not "
            "see their updates; call model.float() before share_memory()",
            [parameter],
        )
    gradient, parameter.grad = parameter.grad, None
    parameter.data = data
    parameter.grad = None if gradient is None else gradient.to(data.dtype)
