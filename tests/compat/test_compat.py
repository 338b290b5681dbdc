import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_reduce, all_to_all, broadcast, gather, irecv, isend, recv, send
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.overrides import BaseTorchFunctionMode

from safetrain import MixedPrecision, compat
from safetrain.compat import (
    autograd,
    collectives,
    compiler,
    distributed,
    distributions,
    lookup,
    modes,
    modules,
    operators,
    optimizers,
    tf32,
)

MODULES = list(pkgutil.iter_modules(compat.__path__))


def test_function_transforms_are_seen_only_while_they_run():
    seen = []

    def note(x):
        seen.append(modes.function_transforms_active())
        return x

    torch.vmap(note)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        note(None)
    note(None)
    assert seen == [True, True, False]


def test_without_autocast_keeps_a_matmul_in_fp32():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with modes.without_autocast():
            assert (x @ x).dtype is torch.float32
        assert (x @ x).dtype is torch.bfloat16


def test_torchs_scaler_leaves_unscaling_to_an_optimizer_that_declares_it():
    weight = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer.step = lambda: (optimizer.grad_scale.item(), optimizer.found_inf.item())
    optimizers.declare_own_unscaling(optimizer)
    scaler.scale(weight).backward()
    assert scaler.step(optimizer) == (4, 0)
    assert weight.grad == 4


def test_cpu_flash_attention_is_what_torch_runs_without_dropout():
    operands = [torch.rand(1, 2, 3, 4, requires_grad=True) for _ in range(3)]
    assert operators.uses_cpu_flash_attention(*operands)
    assert not operators.uses_cpu_flash_attention(*operands, dropout_p=0.5)
    expected = torch.nn.functional.scaled_dot_product_attention(*operands)
    result, log_sums = operators.cpu_flash(*operands)
    grads = operators.cpu_flash_backward(result, *operands, result, log_sums, 0.0, False)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, operands, expected))


def test_multiply_and_check_multiplies_and_finds_infinities():
    finite, infinite = torch.tensor([2.0, 4.0]), torch.tensor([torch.inf])
    assert optimizers.multiply_and_check([finite], 0.5) == 0
    assert finite.tolist() == [1, 2]
    assert optimizers.multiply_and_check([finite, infinite], 1.0) == 1


def test_the_mode_stack_can_be_read_popped_and_pushed():
    with BaseTorchFunctionMode() as outer, BaseTorchFunctionMode() as inner:
        assert modes.stack() == [outer, inner]
        assert modes.innermost() is inner
        popped = modes.pop()
        assert popped is inner and modes.stack() == [outer]
        modes.push(popped)


def test_a_mode_sees_inside_an_opened_function_and_nothing_that_is_hidden():
    seen = []

    class Recorder(BaseTorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    loss = torch.ones(1, requires_grad=True).sum()
    with Recorder():
        with modes.without_torch_function():
            loss.neg()
        modes.opened(torch.autograd.backward)(loss)
    assert torch.ones_like in seen and not {torch.autograd.backward, torch.Tensor.neg} & set(seen)


def test_a_mode_sees_every_collective_with_its_target_first():
    class Instead(BaseTorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func, args[0]

    collectives.reveal()
    x, others = torch.ones(1), [torch.ones(1)]
    with Instead():
        for each in (all_reduce, broadcast, gather, dist.reduce, send, recv, isend, irecv):
            assert each(tensor=x) == (each, x)
        assert dist.scatter(x, others) == (dist.scatter, x)
        assert dist.reduce_scatter(x, others) == (dist.reduce_scatter, x)
        assert all_to_all(others, [x]) == (all_to_all, others)


def test_schemas_tell_pure_operators_from_views_writes_and_questions():
    names = "exp", "linalg_svd", "view", "add_", "numel", "no_such_operator"
    assert list(filter(operators.is_pure, names)) == ["exp", "linalg_svd"]


def test_versions_views_and_autograd_nodes():
    leaf = torch.ones(2, requires_grad=True)
    old, number, new = leaf * 2, autograd.next_node_number(), leaf * 3
    assert autograd.node_number(old.grad_fn) < number <= autograd.node_number(new.grad_fn)
    assert type(new.grad_fn.next_functions[0][0]) is autograd.LeafNode
    assert autograd.version(new) == 0 and autograd.version(new.add_(1)) == 1
    leaf.register_hook(print)
    assert list(autograd.tensor_hooks(leaf).values()) == [print]
    assert autograd.base(new[0]) is new and autograd.base(new) is new


def test_a_view_shares_its_storage_and_hooks_on_saved_tensors_are_seen():
    whole = torch.ones(4)
    ids = list(map(autograd.storage_id, (whole, whole[2:], whole.clone())))
    assert ids[0] == ids[1] != ids[2]
    assert autograd.ordinary_version(whole.add_(1)) == 1
    assert not autograd.saved_tensors_are_hooked()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert autograd.saved_tensors_are_hooked()


def test_the_engine_accumulates_and_frees_the_graph_unless_told():
    leaf = torch.tensor(3.0, requires_grad=True)
    loss = leaf * leaf
    for retain in (True, False):
        autograd.accumulate([loss], [torch.tensor(2.0)], [], retain=retain)
    assert leaf.grad == 24
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_fused_norms_and_products():
    source, target = torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.0])
    operators.multiply_([target], 2)
    assert [norm.item() for norm in operators.norms([source, target])] == [5, 10]
    repeated = torch.sparse_coo_tensor([[0, 0]], source, check_invariants=True)
    assert autograd.sparse_values(repeated).tolist() == [3, 4]


def test_a_modules_own_members_and_compiled_wrappers():
    norm = torch.nn.BatchNorm1d(2)
    assert list(modules.own_parameters(norm)) == ["weight", "bias"]
    assert modules.is_lazy(vars(torch.nn.LazyLinear(1)))
    assert not modules.is_lazy(vars(norm))
    assert "running_mean" in modules.own_buffers(norm)
    assert modules.children(torch.nn.Sequential(norm)) == {"0": norm}
    assert modules.is_compiled_wrapper(torch.compile(norm, backend="eager"))
    assert compiler.is_loaded() and not modules.is_compiled_wrapper(norm)
    assert modules.members(vars(norm))[2] is modules.own_buffers(norm)


def test_a_distribution_says_whether_it_validates():
    normal = torch.distributions.Normal
    assert distributions.validates(normal(0.0, 1.0))
    assert not distributions.validates(normal(0.0, 1.0, validate_args=False))


def test_a_backward_pass_knows_its_number_and_whether_it_retains():
    leaf, seen = torch.ones((), requires_grad=True), []
    loss = 3 * leaf
    loss.register_hook(
        lambda _: seen.append((autograd.running_backward(), autograd.retains_graph()))
    )
    for retain in (True, False):
        assert autograd.capture([loss], [torch.ones(())], [leaf], retain=retain) == (3,)
    (first, kept), (second, freed) = seen
    assert first != second and kept and not freed
    assert autograd.running_backward() is None and leaf.grad is None


def test_an_edit_can_leave_the_version_alone():
    tensor = torch.ones(1)
    with autograd.without_new_version(tensor):
        tensor.add_(1)
    assert tensor == 2 and autograd.version(tensor) == 0


def test_a_checkpoint_is_told_from_other_hooks_on_saved_tensors():
    seen = []

    def note(x):
        seen.append(autograd.is_checkpointing())
        return x.exp()

    torch.utils.checkpoint.checkpoint(note, torch.ones(1, requires_grad=True), use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        note(torch.ones(1))
    assert seen == [True, False]


def test_a_checkpoint_is_recomputed_in_the_scope_of_its_first_run(capsys):
    class Inner(torch.nn.Linear):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.noted, x, use_reentrant=False)

        def noted(self, x):
            y = super().forward(x) @ x.T
            print(y.dtype)  # A replay would take back an entry in a list.
            return y.square()

    model = torch.nn.Sequential(Inner(4, 4))
    precision = MixedPrecision(model, fp32_modules=["0"], audit_every=0, dtype="bf16")
    precision.backward(lambda: model(torch.ones(2, 4)).sum())
    assert capsys.readouterr().out.split() == ["torch.float32"] * 2


def test_schemas_name_the_arguments_that_are_written():
    assert operators.written_arguments(torch.ops.aten.add_.Tensor) == {0, "self"}
    assert operators.written_arguments(torch.ops.aten.add.out) == {"out"}
    assert {edit.__name__ for edit in operators.fused_edits()} >= {
        "_foreach_add_",
        "_foreach_zero_",
    }


def test_tf32_is_held_off_and_put_back():
    conv = torch.backends.cudnn.conv
    assert conv.fp32_precision == "tf32" and tf32.may_round("cuda", "conv")
    tf32.hold("cuda")
    held = conv.fp32_precision
    tf32.release()
    assert (held, conv.fp32_precision) == ("ieee", "tf32")


def test_a_tracer_is_seen_only_while_it_runs():
    seen = []
    torch.fx.symbolic_trace(lambda x: seen.append(compiler.is_fx_tracing()) or x)
    assert seen == [True] and not compiler.is_fx_tracing()


def test_no_private_name_that_is_looked_up_at_import_is_missing():
    found = [importlib.import_module(f"safetrain.compat.{each.name}") for each in MODULES]
    missing = [
        value.args[0]
        for module in found
        for each in vars(module).values()
        for value in (each if isinstance(each, list) else [each])
        if getattr(value, "func", None) is lookup._refuse
    ]
    assert not missing and not compiler._refusals


def test_no_private_name_has_a_default():
    pattern = r'(?:getattr|hasattr)\([^"\n]*, "(_[a-z]\w*)"'
    sources = (Path(compat.__file__).with_name(f"{each.name}.py").read_text() for each in MODULES)
    # Each of these tells one kind of object from another, and is tested below.
    assert {name for each in sources for name in re.findall(pattern, each)} <= {
        "_local_tensor",
        "_fsdp_param_groups",
    }


def test_the_private_state_of_sharded_and_replicated_modules():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
        assert type(autograd.local_shard(sharded.weight)) is not type(sharded.weight)
        assert not distributed.holds_gradients_back(sharded)
        sharded.set_requires_gradient_sync(False)
        assert distributed.holds_gradients_back(sharded)
        seen, model = [], torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model.module.register_forward_hook(lambda *_: seen.append(distributed.running_ddp()))
        model(torch.ones(2))
        assert seen == [model] and distributed.running_ddp() is None
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("raises", [False, True])
def test_fsdp_forgets_a_forward_pass_that_is_replayed(raises):
    def refuse_nan(module, args):
        if raises and not args[0].isfinite().all():
            raise ValueError("the input contains NaN")

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1)
        model, x, seen = torch.nn.Sequential(*layers), 1e6 * torch.randn(2, 4), set()
        (expected,) = torch.autograd.grad(model(x).sum(), layers[0].weight)
        mesh, policy = init_device_mesh("cpu", (1,)), MixedPrecisionPolicy(torch.float16)
        for unit in (layers[2], model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        layers[0].register_forward_pre_hook(lambda first, _: seen.add(first.weight.dtype))
        layers[2].register_forward_pre_hook(refuse_nan)
        precision = MixedPrecision(model, audit_every=0)
        for batch in (x / 1e6, x):
            model.zero_grad()
            seen.clear()
            precision.backward(lambda: model(batch).sum())
        assert precision.promoted == ["0"] and seen == {torch.float32}  # In the pass that is kept.
        assert (layers[0].weight.grad.full_tensor() - expected).norm() < 0.01 * expected.norm()
    finally:
        dist.destroy_process_group()


def test_an_optimizer_is_found_inside_one_that_only_stands_around_it():
    inner, outer = torch.optim.SGD([torch.ones(1)]), object.__new__(torch.optim.Optimizer)
    outer.original = inner
    assert optimizers.innermost(outer) is inner
    inner.other = torch.optim.SGD([torch.ones(1)])
    assert optimizers.innermost(inner) is inner
