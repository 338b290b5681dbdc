"""Whatever is trusted of PyTorch's operator and module databases must give, under plain autocast,
the table's bits, gradients and autograd nodes. The argument is the device."""

import sys

if __name__ == "__main__" and sys.argv[2:] == ["simulated"]:
    from tests import simulated_cuda  # noqa: F401

import copy
import itertools
import warnings

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from safetrain import Policy, emulation
from safetrain.compat.autograd import next_node_number
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.native import Learner
from tests.precision.torch_databases import HALF, SKIPPED, given

DEVICE = sys.argv[1]
MIXTURES = (lambda n: False, lambda n: True, lambda n: n == 0, lambda n: n > 0)
ENGINE = Engine(nn.Linear(1, 1, device=DEVICE), Policy())


def on_device(tensor):
    is_float = tensor.is_floating_point() and tensor.layout is torch.strided
    return tensor.to(DEVICE).requires_grad_(is_float).clone()


def outcome(run, build, call, in_half):
    function, (args, kwargs) = build(), tree_map_only(torch.Tensor, on_device, given(call, in_half))
    inputs = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    torch.manual_seed(1)
    first = next_node_number()
    result = run(lambda: function(*args, **kwargs))
    nodes = next_node_number() - first
    results = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
    roots = [each for each in results if each.requires_grad and each.is_floating_point()]
    try:
        seeds = list(map(torch.rand_like, roots))
        gradients = torch.autograd.grad(roots, inputs, seeds, materialize_grads=True)
    except RuntimeError:
        gradients = []
    return nodes, [*results, *gradients]


def natively(call):
    with torch.autocast(DEVICE, HALF, cache_enabled=False):
        return call()


def faults(name, build, call):
    """Yields None for each trusted mixture that agrees."""
    for in_half in MIXTURES:
        learner = Learner(set(), lambda tensor: True, checks_outputs=False)
        mode = PrecisionMode(ENGINE.setup, ENGINE.plan, [learner])

        def watched(function):
            with ENGINE.passing(mode), ENGINE.forward(mode):
                return learner.route(mode, "_root_", function, (), {})

        try:
            expected = outcome(watched, build, call, in_half)
        except Exception:
            continue
        if learner.watched:
            continue
        try:
            found = outcome(natively, build, call, in_half)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
            yield None
        except Exception as error:
            yield f"{name}, mixture {MIXTURES.index(in_half)}: {' '.join(str(error).split()):.200}"


def operators():
    for info in op_db:
        name = f"{info.name}.{info.variant_test_name}"
        if SKIPPED.search(name) or torch.float32 not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        for sample in itertools.islice(info.sample_inputs("cpu", torch.float32), 1, 6, 2):
            call = (sample.input, *sample.args), sample.kwargs
            yield from faults(name, lambda: info.op, call)
            if info.inplace_variant and not sample.broadcasts_input:
                yield from faults(f"{name} in place", lambda: info.inplace_variant, call)


def modules():
    for info in module_db:
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", torch.float32, False, training=True)
        for sample in itertools.islice((x for x in samples if x.forward_input is not None), 2):
            made, call = sample.constructor_input, sample.forward_input

            def build():
                torch.manual_seed(0)
                args, kwargs = copy.deepcopy((made.args, made.kwargs))
                return info.module_cls(*args, **kwargs).to(DEVICE)

            yield from faults(info.name, build, (call.args, call.kwargs))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(DEVICE == "cuda", warn_only=True)
    with emulation.forced(native=True):
        outcomes = [*operators(), *modules()]
    print(len(outcomes), "calls", *sorted(set(filter(None, outcomes))), sep="\n")
    sys.exit(any(outcomes))
