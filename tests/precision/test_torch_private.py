import torch

from safetrain.precision import torch_private


def test_function_transforms_are_seen_only_while_they_run():
    seen = []

    def note(x):
        seen.append(torch_private.function_transforms_active())
        return x

    torch.vmap(note)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        note(None)
    note(None)
    assert seen == [True, True, False]


def test_without_autocast_keeps_a_matmul_in_fp32():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with torch_private.without_autocast():
            assert (x @ x).dtype is torch.float32
        assert (x @ x).dtype is torch.bfloat16


def test_torchs_scaler_leaves_unscaling_to_an_optimizer_that_declares_it():
    weight = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer.step = lambda: (optimizer.grad_scale.item(), optimizer.found_inf.item())
    torch_private.declare_own_unscaling(optimizer)
    scaler.scale(weight).backward()
    assert scaler.step(optimizer) == (4, 0)
    assert weight.grad == 4


def test_cpu_flash_attention_is_what_torch_runs_without_dropout():
    operands = [torch.rand(1, 2, 3, 4, requires_grad=True) for _ in range(3)]
    assert torch_private.uses_cpu_flash_attention(*operands)
    assert not torch_private.uses_cpu_flash_attention(*operands, dropout_p=0.5)
    expected = torch.nn.functional.scaled_dot_product_attention(*operands)
    result, log_sums = torch_private.cpu_flash(*operands)
    grads = torch_private.cpu_flash_backward(result, *operands, result, log_sums, 0.0, False)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, operands, expected))


def test_multiply_and_check_multiplies_and_finds_infinities():
    finite, infinite = torch.tensor([2.0, 4.0]), torch.tensor([torch.inf])
    assert torch_private.multiply_and_check([finite], 0.5) == 0
    assert finite.tolist() == [1, 2]
    assert torch_private.multiply_and_check([finite, infinite], 1.0) == 1
