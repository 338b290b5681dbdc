import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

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


def test_the_mode_stack_can_be_read_popped_and_pushed():
    with BaseTorchFunctionMode() as outer, BaseTorchFunctionMode() as inner:
        assert torch_private.function_modes() == [outer, inner]
        assert torch_private.innermost_function_mode() is inner
        popped = torch_private.pop_function_mode()
        assert popped is inner and torch_private.function_modes() == [outer]
        torch_private.push_function_mode(popped)


def test_a_mode_sees_inside_an_opened_function_and_nothing_that_is_hidden():
    seen = []

    class Recorder(BaseTorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    loss = torch.ones(1, requires_grad=True).sum()
    with Recorder():
        with torch_private.without_torch_function():
            loss.neg()
        torch_private.opened(torch.autograd.backward)(loss)
    assert torch.ones_like in seen and not {torch.autograd.backward, torch.Tensor.neg} & set(seen)


def test_schemas_tell_pure_operators_from_views_writes_and_questions():
    names = "exp", "linalg_svd", "view", "add_", "numel", "no_such_operator"
    assert list(filter(torch_private.is_pure_operator, names)) == ["exp", "linalg_svd"]


def test_versions_views_and_autograd_nodes():
    leaf = torch.ones(2, requires_grad=True)
    old, number, new = leaf * 2, torch_private.next_node_number(), leaf * 3
    assert torch_private.node_number(old.grad_fn) < number <= torch_private.node_number(new.grad_fn)
    assert type(new.grad_fn.next_functions[0][0]) is torch_private.LeafNode
    assert torch_private.version(new) == 0 and torch_private.version(new.add_(1)) == 1
    leaf.register_hook(print)
    assert list(torch_private.tensor_hooks(leaf).values()) == [print]
    assert torch_private.is_view(new[0]) and not torch_private.is_view(new)


def test_a_view_shares_its_storage_and_hooks_on_saved_tensors_are_seen():
    whole = torch.ones(4)
    ids = list(map(torch_private.storage_id, (whole, whole[2:], whole.clone())))
    assert ids[0] == ids[1] != ids[2]
    assert torch_private.ordinary_version(whole.add_(1)) == 1
    assert not torch_private.saved_tensors_are_hooked()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert torch_private.saved_tensors_are_hooked()


def test_the_engine_accumulates_and_frees_the_graph_unless_told():
    leaf = torch.tensor(3.0, requires_grad=True)
    loss = leaf * leaf
    for retain in (True, False):
        torch_private.run_engine(loss, torch.tensor(2.0), retain)
    assert leaf.grad == 24
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_fused_norms_and_products():
    source, target = torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.0])
    torch_private.multiply_([target], 2)
    assert [norm.item() for norm in torch_private.norms([source, target])] == [5, 10]
    repeated = torch.sparse_coo_tensor([[0, 0]], source, check_invariants=True)
    assert torch_private.sparse_values(repeated).tolist() == [3, 4]


def test_a_modules_own_members_and_compiled_wrappers():
    norm = torch.nn.BatchNorm1d(2)
    assert list(torch_private.own_parameters(norm)) == ["weight", "bias"]
    assert torch_private.was_lazy(vars(torch.nn.LazyLinear(1)))
    assert not torch_private.was_lazy(vars(norm))
    assert "running_mean" in torch_private.own_buffers(norm)
    assert torch_private.children(torch.nn.Sequential(norm)) == {"0": norm}
    assert torch_private.is_compiled_wrapper(torch.compile(norm, backend="eager"))
    assert torch_private.compiler_loaded() and not torch_private.is_compiled_wrapper(norm)
    assert torch_private.members(vars(norm))[2] is torch_private.own_buffers(norm)


def test_a_distribution_says_whether_it_validates():
    normal = torch.distributions.Normal
    assert torch_private.validates(normal(0.0, 1.0))
    assert not torch_private.validates(normal(0.0, 1.0, validate_args=False))
