"""After Ctrl-C at any moment, the process goes on as plain PyTorch would."""

import copy
import random
import sys

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

from safetrain import wrap
from tests.cases.judge import flat_gradient
from tests.guard.rigs import BEYOND_HALF, relative_error
from tests.wrapping.test_wrap import batch, net


def interrupted(run, moment):
    """Raise KeyboardInterrupt where Python would look for a signal for the ``moment``th time.

    That is when a function starts, and when one that is written in C has returned.
    """
    seen = 0

    def watch(frame, event, argument):
        nonlocal seen
        if event in ("call", "c_return") and (seen := seen + 1) == moment:
            sys.setprofile(None)
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        run()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    return seen


def thread_state():
    return (
        _get_current_function_mode_stack(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_cache_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch._C._is_torch_function_enabled(),
        torch._C._dispatch_tls_local_exclude_set(),
        torch.distributions.Distribution._validate_args,
    )


def train(model, gain=1):
    model(batch(gain)).square().mean().backward()


def evaluate(model):
    model(batch())


# The calls before the interrupted one, and that one.
STEPS = {
    "healthy": (2, train),
    "audited": (0, train),
    "repaired": (2, lambda model: train(model, BEYOND_HALF)),
    "evaluated": (2, evaluate),
}


def check(kind, moment):
    """Returns how many moments the step has had."""
    torch.manual_seed(0)
    model = nn.Sequential(net(4), nn.BatchNorm1d(4), net(4))
    hook = model[0][0].weight.register_hook(lambda gradient: 2 * gradient)
    twin, (before, step) = copy.deepcopy(model), STEPS[kind]
    twin[0][0].weight.register_hook(lambda gradient: 2 * gradient)
    wrap(model, fp32_modules=["2.0"])
    for _ in range(before):
        train(model)
    with torch.set_grad_enabled(kind != "evaluated"):
        state = thread_state()
        moments = interrupted(lambda: step(model), moment)
        assert thread_state() == state, moment
    x = batch()
    for each in (model, twin):
        each.zero_grad()
        checkpoint(each, x, use_reentrant=False).square().mean().backward()
    assert 0 < relative_error(flat_gradient(model), flat_gradient(twin)) < 0.02, moment
    hook.remove()
    return moments


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", STEPS)
def test_training_goes_on_after_an_interrupt(kind):
    check(kind, 0)
    for moment in random.Random(0).sample(range(1, check(kind, 0)), 20):
        check(kind, moment)


def test_an_interrupt_just_after_a_block_is_entered_leaves_interception_on():
    """From Python 3.14 it can strike there, and the block's exit never runs."""

    def enter_and_interrupt(*call):
        torch._C.DisableTorchFunction().__enter__()
        raise KeyboardInterrupt

    model, state = wrap(net(4)), thread_state()
    next(model.children()).register_forward_hook(enter_and_interrupt)
    with pytest.raises(KeyboardInterrupt), torch.no_grad():
        model(batch())
    assert thread_state() == state
