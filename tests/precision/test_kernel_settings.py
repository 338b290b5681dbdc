"""What a kernel is told and given. ``test_rules_on_cuda.py`` checks what a GPU makes of it."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from safetrain import MixedPrecision, emulation
from safetrain.compat import tf32
from tests.guard.rigs import relative_error

SETTING = torch._C._get_fp32_precision_getter
SWITCHES = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("conv", "rnn", "matmul")]


class Kernels(TorchDispatchMode):
    def __init__(self, look):
        super().__init__()
        self.look = look

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.look(func.overloadpacket.__name__, args)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def rounding():
    torch._C._set_fp32_precision_setter("mkldnn", "all", "tf32")
    before = [SETTING(*each) for each in SWITCHES]
    yield
    after = [SETTING(*each) for each in SWITCHES]
    torch._C._set_fp32_precision_setter("mkldnn", "all", "none")
    assert after == before and SETTING("mkldnn", "conv") == "none"  # It still inherits.


def test_only_an_fp32_places_kernels_are_told_not_to_round(rounding):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh(), nn.Linear(3, 3))
    precision, seen = MixedPrecision(model, fp32_modules=["0", "2"], audit_every=0), set()

    def look(name, args):
        seen.add((name, SETTING("mkldnn", "conv" if "conv" in name else "matmul")))

    with Kernels(look):
        precision.backward(lambda: model(torch.randn(4, 2, 3)).square().mean())
    for name in ("convolution", "convolution_backward", "addmm", "mm"):
        assert (name, "ieee") in seen and (name, "tf32") not in seen
    assert ("tanh", "ieee") not in seen and ("tanh_backward", "ieee") not in seen


def test_the_setting_is_put_back_after_a_backward_kernel_has_raised(rounding):
    def look(name, args):
        if name == "convolution_backward":
            raise KeyboardInterrupt

    model = nn.Conv1d(2, 2, 1)
    with Kernels(look), pytest.raises(KeyboardInterrupt):
        MixedPrecision(model, fp32_modules=["*"]).backward(lambda: model(torch.ones(2, 3)).sum())


def test_cudnns_default_is_left_as_it_was():
    assert tf32.may_round("cuda", "conv")
    tf32.hold("cuda")
    assert SETTING("cuda", "conv") == "ieee"
    tf32.release()
    assert torch.backends.cudnn.allow_tf32 and SETTING("generic", "all") == "none"


def test_an_rnns_flat_weights_have_a_flat_copy():
    torch.manual_seed(0)
    model, x, layouts = nn.GRU(4, 4, 2), torch.randn(3, 2, 4), []
    # As cuDNN lays them out: matrices, and then biases.
    ordered = sorted(model.parameters(), key=lambda each: -each.dim())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(ordered).detach(), ordered)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    precision = MixedPrecision(model, optimizer, audit_every=0)

    class Weights(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.gru:
                layouts.append(
                    [(w.data_ptr() - args[2][0].data_ptr()) / w.itemsize for w in args[2]]
                )
                layouts[-1].append(len({w.untyped_storage().data_ptr() for w in args[2]}))
            return func(*args, **(kwargs or {}))

    for _ in range(2):
        optimizer.zero_grad()
        with Weights(), emulation.forced(native=True):
            (expected,) = torch.autograd.grad(model(x)[0].square().mean(), model.weight_hh_l0)
            precision.backward(lambda: model(x)[0].square().mean())
        assert 0 < relative_error(model.weight_hh_l0.grad, expected) < 0.01
        precision.step()
    assert len(layouts) >= 4 and all(each == layouts[0] for each in layouts)


def test_an_fp32_place_is_not_held_to_flash_attention():
    x = torch.randn(3, 4)  # No flash kernel takes two dimensions, as CUDA's takes no fp32.
    expected = nn.functional.scaled_dot_product_attention(x, x, x)
    precision = MixedPrecision(nn.Identity(), fp32_modules=["_loss_"])
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), precision.autocast():
        assert torch.equal(nn.functional.scaled_dot_product_attention(x, x, x), expected)
