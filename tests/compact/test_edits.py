"""Code outside the call does to compact weights what it does to fp32 ones, bit for bit."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import safetrain
from safetrain.errors import ConfigError
from tests.compact.rigs import DOORS, Run, batch, error, masters, network, pair


def assigned(p):
    p.data = p.data - 1e-5 * p.data.sign()


def swapped(p):
    kept = p.detach().clone()
    p.zero_()
    p.copy_(kept)


def parked(p):
    kept = p.data.to("cpu", copy=True)
    p.data = torch.zeros_like(p)
    p.data = kept


def item_assigned(p):
    p[[0, 2]] += 1e-5
    p.data[1, 3:] = 0.1


EDITS = {
    "add_": lambda p: p.add_(1e-5),
    "data": lambda p: p.data.mul_(0.9999),
    "detach": lambda p: p.detach().clamp_(-0.1001, 0.1001),
    "a view": lambda p: p.data.t()[2:5].view(3, -1)[:, ::2].sub_(1e-5),
    "a flat view": lambda p: p.view(-1)[3:].div_(1.0001),
    "a rare view": lambda p: torch.diagonal(p).add_(1e-5),
    "chunks": lambda p: p.chunk(2)[1].add_(1e-5),
    "out": lambda p: torch.add(p, 1e-5, out=p.data),
    "foreach": lambda p: torch._foreach_mul_([p], [0.9999]),
    "init": lambda p: nn.init.normal_(p),
    "orthogonal": lambda p: nn.init.orthogonal_(p),
    "noise": lambda p: p.add_(torch.randn_like(p), alpha=1e-5),
    "a product": lambda p: p.data.addmm_(p[:, :2], p[:2], alpha=1e-4),
    "a cast": lambda p: p.copy_((p + 1e-5).to(p.dtype)),
    "casts": lambda p: setattr(p, "data", (p.float().t() * 1.0001).t().type(p.dtype)),
    "a cast of parts": lambda p: p.copy_(torch.cat([p[:2] + 1e-5, p[2:]]).to(p.device, p.dtype)),
    "rounded on purpose": lambda p: p.copy_(p.float().half().float()),
    "reshaped in place": lambda p: p.copy_((2 * p).t_().unsqueeze_(0)[0].t()),
    "normalised": lambda p: p.copy_(F.normalize(p)),
    **{each.__name__: each for each in (assigned, swapped, parked, item_assigned)},
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_edit_keeps_what_fp32_keeps(name, context):
    models = pair()
    for model in models:
        torch.manual_seed(0)
        with context():
            EDITS[name](model[0].weight)
    assert torch.equal(*map(masters, models)) and models[0][0].weight.dtype is torch.bfloat16


def test_an_edit_of_a_leaf_with_gradients_on_is_an_error_as_ever():
    compact, plain = pair()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        compact[0].weight.add_(1)
    with pytest.raises(ValueError, match="read-only"):
        compact[0].weight.detach().numpy()[0] = 1
    assert torch.equal(masters(compact), masters(plain))


def by_state_dicts(average, model):
    for mean, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        mean.copy_(0.999 * mean + 0.001 * new)


def by_parameters(update):
    return lambda average, model: list(map(update, average.parameters(), model.parameters()))


@pytest.mark.parametrize(
    "update",
    [
        by_parameters(lambda mean, new: mean.lerp_(new, 0.001)),
        by_parameters(lambda mean, new: mean.data.mul_(0.999).add_(new.data, alpha=0.001)),
        by_state_dicts,
    ],
)
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda _: network()])
def test_an_average_of_the_weights_is_fp32s(update, copied):
    found = []
    for model in pair():
        average = copied(model).requires_grad_(False)
        with torch.no_grad():
            model[0].weight.add_(0.01)
            for _ in range(3):
                update(average, model)
        found.append(masters(average))
    assert torch.equal(*found) and not torch.equal(found[0], masters(network()))


def test_torchs_averaged_model_is_fp32s():
    found = []
    for model in pair():
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
        for _ in range(3):
            average.update_parameters(model)
            model[0].weight.data.add_(0.01)
        found.append(masters(average))
    assert torch.equal(*found)


def test_an_update_that_is_lost_in_an_unrelated_tensor_is_reported_at_its_line(caplog):
    run = Run("wrap", network()).train(range(1))
    weight = run.model[0].weight
    unrelated = network(1).bfloat16()[0].weight
    with torch.no_grad():
        for _ in range(2):
            unrelated.copy_(unrelated + 1e-4 * weight)
        unrelated.add_(weight, alpha=-1)
    (message,) = caplog.messages
    assert message.startswith(__file__) and "rounding lost most of the change" in message
    unrelated = network(2).bfloat16()[0].weight.detach()
    unrelated.add_(weight.detach(), alpha=1e-4)
    assert ": Sequential: a plain" in caplog.messages[1]


def test_a_plain_bf16_backup_is_reported_when_training_goes_on_from_it(caplog):
    weight = Run("wrap", network()).train(range(1)).model[0].weight.data
    backup, before = torch.empty(weight.shape, dtype=weight.dtype), weight.clone()
    weight.copy_(backup.copy_(weight))
    assert torch.equal(weight, before) and not caplog.text and type(backup) is torch.Tensor
    weight.zero_().copy_(backup)
    assert "keep a backup with weight.detach().clone()" in caplog.text


@pytest.mark.parametrize("index", [0, 1])
def test_a_weight_that_comes_back_from_a_plain_buffer_is_reported(index, caplog):
    weight = list(pair()[0].parameters())[index]
    buffer = torch.empty(weight.shape, dtype=weight.dtype).copy_(weight.data)
    weight.data = torch.empty(0, dtype=weight.dtype)
    weight.data = buffer
    assert "keep a backup" in caplog.text


def test_a_master_goes_through_numpy():
    compact, plain = (model[0].weight.detach().float() for model in pair())
    compact.numpy()[0] = plain.numpy()[0] = 1
    assert torch.equal(compact, plain)


def test_safetensors_says_that_it_rounds_until_the_model_is_unwrapped(caplog):
    save = pytest.importorskip("safetensors.torch").save
    save(safetrain.wrap(network().bfloat16(), weights="compact").state_dict())
    save(safetrain.unwrap(pair()[0]).state_dict())
    assert not caplog.text
    run = Run("wrap", network()).train(range(1))
    save(run.model.state_dict())
    (message,) = caplog.messages
    assert message.startswith(__file__) and "safetrain.unwrap(model)" in message
    assert ": Sequential: safetensors saves" in message


@pytest.mark.parametrize(
    "cast",
    [
        lambda x: x.bfloat16(),
        lambda x: x.to(torch.bfloat16),
        lambda x: x.to("cpu", dtype=torch.bfloat16, copy=True),
        lambda x: x.type(torch.bfloat16),
        lambda x, dtype=torch.bfloat16: x.to(dtype).float(),
    ],
)
@pytest.mark.parametrize("made", [lambda p: p, lambda p: p.data.float(), lambda p: 2 * p])
def test_a_cast_that_is_meant_to_round_does_as_on_fp32_weights(cast, made):
    weights = [made(model[0].weight) for model in pair()]
    compact, plain = (cast(each) - each.float() for each in weights)
    assert torch.equal(compact, plain) and plain.abs().max() > 1e-4


def test_torch_testing_compares_any_two_kinds_of_weight():
    compact, plain = (model[0].weight for model in pair())
    for ours in (compact.float(), 1 * compact, compact.data):
        for first, second in ((ours, plain), (plain, ours)):
            torch.testing.assert_close(first, second, rtol=0, atol=0, check_dtype=False)
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(ours, nn.Parameter(plain + 1e-4), check_dtype=False)
        assert not isinstance(plain, type(ours))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize("weights", ["compact", "fp32"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_exported_file_has_the_masters_and_training_goes_on(door, exports, weights, dtype):
    models = [network().bfloat16() for _ in range(2)]
    for model in models:
        model[3].requires_grad_(False)
    run, unexported = (Run(door, each, weights=weights).train(range(2)) for each in models)
    file, x = io.BytesIO(), batch(0)[0].to(dtype)
    if exports:
        torch.export.save(torch.export.export(run.model, (x,)), file)
    else:
        torch.jit.save(torch.jit.trace(run.model, x), file)
    file.seek(0)
    loaded = torch.export.load(file).module() if exports else torch.jit.load(file)
    assert torch.equal(loaded(x), safetrain.unwrap(copy.deepcopy(run.model)).float()(x.float()))
    assert run.model[3].weight.dtype is torch.bfloat16
    assert torch.equal(*(masters(each.train([2]).model) for each in (run, unexported)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("weights", ["compact", "fp32"])
def test_onnx_and_traced_methods_have_the_masters(weights):
    runtime = pytest.importorskip("onnxruntime")
    model = Run("wrap", network().bfloat16(), weights=weights).train(range(2)).model
    x, file = batch(0)[0].half(), io.BytesIO()
    expected = safetrain.unwrap(copy.deepcopy(model))(x.float())
    assert torch.equal(torch.jit.trace_module(model, {"forward": x})(x), expected)
    torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"])
    (found,) = runtime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected)


def test_what_is_not_a_weight_stays_plain():
    model = pair()[0]
    weight, x = model[0].weight, batch(0, size=5)[0]
    for each in (weight.norm(), weight.half(), F.linear(x, weight), model(x), (2 * weight).sum(0)):
        assert type(each) is torch.Tensor


@pytest.mark.parametrize("rows", [20, 40])
def test_a_resized_weight_keeps_the_bits_of_its_rows(rows):
    models = pair()
    for model in models:
        weight = model[0].weight
        resized = torch.ones(rows, 16, dtype=weight.dtype)
        resized[:32] = weight.data[:rows]
        weight.data = resized
    assert torch.equal(*map(masters, models))


def test_an_optimizer_resumes_the_bits_of_weights_that_were_assigned():
    first, model = Run("wrap", network()).train(range(2)), pair(1)[0]
    rounded = {key: x.view(torch.int16).clone() for key, x in first.model.state_dict().items()}
    model.load_state_dict({key: x.view(torch.bfloat16) for key, x in rounded.items()}, assign=True)
    torch.optim.AdamW(model.parameters()).load_state_dict(first.optimizer.state_dict())
    assert torch.equal(masters(model), masters(first.model))


@pytest.mark.parametrize("safely", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_merging_an_adapter_and_taking_it_out_changes_no_weight(safely, dora):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(
        r=2, target_modules=["0", "3"], init_lora_weights=False, use_dora=dora
    )
    model = peft.get_peft_model(network().bfloat16(), settings)
    before = masters(model)
    safetrain.wrap(model, weights="compact")
    expected = model(batch(0)[0]).detach()
    for _ in range(10):
        model.merge_adapter(safe_merge=safely)
        assert error(model(batch(0)[0]).detach(), expected) < 0.03
        model.unmerge_adapter()
    assert (masters(model) - before).abs().max() < 1e-6


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("assigns", [False, True])
def test_an_average_inside_forward_moves_once_for_each_batch(door, assigns):
    class Momentum(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = network(), network(1).requires_grad_(False)

        def forward(self, x):
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                if assigns:
                    key.data = key.data * 0.999 + query.data * 0.001
                else:
                    key.data.mul_(0.999).add_(query.data, alpha=0.001)
            return self.query(x) + self.key(x)

    def averaged(door, model):
        run = Run(door, model, lambda weights: torch.optim.SGD(weights, 0.0), audit_every=1)
        return masters(run.train(range(3)).model)

    assert torch.equal(
        averaged(door, Momentum().bfloat16()), averaged(None, Momentum().bfloat16().float())
    )


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("promoted", ["Sequential", "Reader"])
def test_a_promoted_module_reads_its_masters(door, promoted):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(8, 16), nn.Linear(16, 16)
            self.matrix, self.gain = nn.Parameter(torch.randn(4, 16)), nn.Parameter(torch.randn(9))

        def forward(self, x):
            x = self.layer(x + self.table(torch.arange(len(x)) % 8))
            return x @ self.matrix.t() * self.gain[:4]

    torch.manual_seed(0)
    plain = Run(None, nn.Sequential(Reader()))
    compact = Run(door, copy.deepcopy(plain.model), fp32_modules=[promoted])
    for run in (plain, compact):
        run.backward(*batch(0))
    for ours, theirs in zip(compact.model.parameters(), plain.model.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad.bfloat16())


@pytest.mark.parametrize(
    "positions",
    [
        lambda dtype: torch.arange(1000, 1032).to(dtype),
        lambda dtype: torch.arange(1000, 1032, dtype=dtype),
        lambda dtype: torch.linspace(1000, 1031, 32, dtype=dtype),
        lambda dtype: torch.tensor(range(1000, 1032), dtype=dtype),
    ],
)
def test_positions_in_the_weights_dtype_end_as_in_fp32(positions):
    class Positioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = network()

        def forward(self, x):
            return self.body(x + positions(self.body[0].weight.dtype)[:, None].sin())

    model = Run("wrap", Positioned(), audit_every=1000).train(range(7)).model
    expected = Run(None, Positioned()).train(range(7)).model
    assert error(model(batch(0)[0]).detach(), expected(batch(0)[0]).detach()) < 0.02
    assert safetrain.guard_of(model).promoted == ["_root_:self"]


def test_pruning_and_parametrizations_keep_the_masters():
    models = pair()
    for model in models:
        prune.l1_unstructured(model[0], "weight", 0.5)
        nn.utils.parametrizations.weight_norm(model[3])
        model(batch(0)[0]).sum().backward()
        prune.remove(model[0], "weight")
    assert torch.equal(*map(masters, models))


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(32, 2), nn.Linear(2, 32)

    def forward(self, weight):
        return weight + self.up(self.down(weight))


@pytest.mark.parametrize("weights", ["compact", "fp32"])
@pytest.mark.parametrize(
    "register",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda layer: parametrize.register_parametrization(layer, "weight", LowRank()),
    ],
)
def test_removing_a_parametrization_leaves_fp32s_weight(register, weights):
    register((plain := network())[3])
    register((guarded := network())[3])
    for model in (plain, safetrain.wrap(guarded, weights=weights)):
        model.eval()(batch(0)[0]).sum().backward()
        parametrize.remove_parametrizations(model[3], "weight")
        model(batch(0)[0]).sum().backward()
    assert torch.equal(masters(guarded), masters(plain))
    assert guarded[3].weight.dtype is guarded[0].weight.dtype


def test_a_penalty_outside_the_call_has_a_gradient():
    models = pair()
    for model in models:
        sum(each.square().sum() for each in model.parameters()).backward()
    assert torch.equal(models[0][0].weight.grad, models[1][0].weight.grad.bfloat16())


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return safetrain.wrap(
        torch.load(io.BytesIO(file.getvalue()), weights_only=False), weights="compact"
    )


def assigned_state(model):
    other = pair(1)[0]
    other.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return other


@pytest.mark.parametrize(
    "change",
    [
        *(copy.deepcopy, safetrain.unwrap, reloaded, assigned_state),
        *(nn.Module.float, nn.Module.bfloat16, nn.Module.cpu, nn.Module.share_memory),
    ],
)
def test_an_fp32_model_keeps_all_its_bits(change):
    compact, plain = pair()
    changed = change(compact)
    assert torch.equal(masters(changed), masters(plain))
    is_wide = change in (safetrain.unwrap, nn.Module.float)
    assert changed[0].weight.dtype is (torch.float32 if is_wide else torch.bfloat16)
    changed(batch(0)[0]).sum().backward()
    assert torch.equal(masters(changed), masters(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_processes_share_are_trained_where_they_are(dtype):
    model = network().to(dtype).share_memory()
    others = model[0].weight.detach()
    Run("wrap", model).train(range(2))
    assert torch.equal(others, model[0].weight) and not others.equal(network().to(dtype)[0].weight)


def test_shared_weights_that_have_to_be_widened_are_reported(caplog):
    Run("wrap", network().bfloat16().share_memory(), weights="fp32").train(range(1))
    assert sum("call model.float() before share_memory()" in x for x in caplog.messages) == 1


def test_a_setting_that_is_not_known_is_refused():
    with pytest.raises(ConfigError, match="it must be fp32 or compact"):
        safetrain.wrap(network(), weights="bf16")
