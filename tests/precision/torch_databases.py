"""One sample each of a third of the public operators and modules, with all, the first or the rest
of the floating inputs in 16 bits. The results, and the inputs and buffers afterwards, must be
fp32's."""

import copy
import itertools
import random
import re
import sys
import warnings

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from safetrain import MixedPrecision

# Private, uninitialised, a singular matrix that rounding makes regular, and a faulty fp32 `out=`.
SKIPPED = re.compile(r"^_|^torch\.ops|empty|resize_|pinv\.singular|ihfft[2n]")
MIXTURES = (lambda n: True, lambda n: n == 0, lambda n: n > 0)
HALF, TOLERANCE = torch.float16, 0.02
PRECISION = MixedPrecision(nn.Identity())


def is_float(tensor):
    return tensor.dtype is torch.float32 and tensor.layout is torch.strided


def given(call, in_half):
    """Fresh arguments that 16 bits hold exactly, of which the chosen ones are 16-bit."""
    count = itertools.count()

    def convert(tensor):
        if not (is_float(tensor) and tensor.detach().half().isfinite().all()):
            return tensor.detach().clone()
        return tensor.detach().half().to(HALF if in_half(next(count)) else torch.float32)

    return tree_map_only(torch.Tensor, convert, call)


def differs(actual, expected):
    if not isinstance(expected, torch.Tensor):
        return False
    actual, expected = (each.detach().to_dense().to(torch.cdouble) for each in (actual, expected))
    fits = expected.abs() < torch.finfo(HALF).max
    if actual.shape != expected.shape:
        return True
    return not (actual - expected)[fits].norm() <= TOLERANCE * expected[fits].norm() + 1e-4


def faults(name, build, call):
    """``build`` gives a fresh function. Yields None for each mixture that holds."""

    def run(in_half, context):
        function, (args, kwargs) = build(), given(call, in_half)
        torch.manual_seed(1)
        with context:
            result = function(*args, **kwargs)
        buffers = list(function.buffers()) if isinstance(function, nn.Module) else []
        return tree_leaves((result, args, kwargs, buffers))

    try:
        expected = run(lambda n: False, torch.enable_grad())
    except Exception:
        return
    floats = sum(isinstance(each, torch.Tensor) and is_float(each) for each in tree_leaves(call))
    for in_half in MIXTURES[: 3 if floats > 1 else 1]:
        try:
            actual = run(in_half, PRECISION.autocast())
        except Exception as error:
            yield f"{name} raises {error!r}"
        else:
            pairs = zip(actual, expected, strict=True)
            yield f"{name} differs" if any(itertools.starmap(differs, pairs)) else None


def chosen(samples, rng):
    samples = list(itertools.islice(samples, 8)) if rng.random() < 1 / 3 else []
    return [rng.choice(samples)] if samples else []


def operators():
    for info in op_db:
        name = f"{info.name}.{info.variant_test_name}"
        if SKIPPED.search(name) or torch.float32 not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        for sample in chosen(info.sample_inputs("cpu", torch.float32), random.Random(name)):
            args, kwargs = (sample.input, *sample.args), sample.kwargs
            yield from faults(name, lambda: info.op, (args, kwargs))
            if info.inplace_variant and not sample.broadcasts_input:
                yield from faults(f"{name} in place", lambda: info.inplace_variant, (args, kwargs))
            writes = info.supports_out and "dtype" not in kwargs
            if writes and isinstance(out := info.op(*args, **kwargs), torch.Tensor):
                call = args, kwargs | {"out": torch.zeros_like(out)}
                yield from faults(f"{name} with out=", lambda: info.op, call)


def modules():
    for info in module_db:
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", torch.float32, False, training=True)
        usable = (each for each in samples if each.forward_input is not None)
        for sample in chosen(usable, random.Random(info.name)):
            made, call = sample.constructor_input, sample.forward_input

            def build():
                torch.manual_seed(0)
                return info.module_cls(*copy.deepcopy(made.args), **copy.deepcopy(made.kwargs))

            yield from faults(info.name, build, (call.args, call.kwargs))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    outcomes = [*operators(), *modules()]
    print(len(outcomes), "calls", *filter(None, outcomes), sep="\n")
    sys.exit(any(outcomes))
