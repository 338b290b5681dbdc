import pytest
import torch

from safetrain import emulation
from safetrain.emulation import hardware


def is_torchs(size, dtype=torch.float16, device="cpu"):
    x = torch.ones(size, size, device=device, dtype=dtype, requires_grad=True)
    return emulation.run(torch.mm, (x, x), {}).grad_fn.__class__.__name__ == "MmBackward0"


def test_without_16_bit_arithmetic_only_tiny_operands_get_torchs_kernel(monkeypatch):
    monkeypatch.setitem(hardware._native, ("cpu", torch.float16), False)
    assert is_torchs(32) and not is_torchs(33)
    assert is_torchs(33, torch.float32) and is_torchs(33, device="meta")


@pytest.mark.parametrize("native", [False, True])
def test_either_kernel_can_be_forced_for_a_while(native):
    before = is_torchs(2), is_torchs(33)
    with emulation.forced(native=native):
        assert is_torchs(2) == is_torchs(33) == native
    assert (is_torchs(2), is_torchs(33)) == before


@pytest.mark.parametrize(
    ("features", "fp16", "bf16"),
    [
        (["avx512_f", "f16c"], False, False),
        (["avx512_bf16"], False, True),
        (["avx512_fp16", "avx512_bf16", "amx_bf16"], False, True),
        (["amx_fp16"], True, False),
    ],
)
def test_a_cpu_is_judged_for_each_dtype(features, fp16, bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert (hardware._cpu_has(torch.float16), hardware._cpu_has(torch.bfloat16)) == (fp16, bf16)
