import copy
import dataclasses
import json
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import safetrain
from safetrain import MixedPrecision, Policy, SafetrainError
from safetrain.guard import saved_state
from tests.guard.rigs import BEYOND_HALF, Rig, relative_error


def test_importing_safetrain_loads_nothing_heavy():
    heavy = "hydra", "omegaconf", "PIL", "skimage", "gymnasium", "safetensors", "torch._dynamo"
    code = f"import sys, safetrain; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("patterns", "in_fp32"),
    [
        ([], ""),
        (["tail"], "bc"),
        (["tail.*"], "bc"),
        (["tail.1"], "c"),
        (["tail:self"], ""),
        (["Linear"], "abc"),
        (["_root_"], "abc"),
        (["_root_:self", "_loss_"], ""),
    ],
)
def test_fp32_modules_takes_names_globs_and_classes(patterns, in_fp32):
    layers = {name: nn.Linear(4, 4) for name in "abc"}
    model = nn.Sequential()
    model.head, model.tail = layers["a"], nn.Sequential(layers["b"], layers["c"])
    precision, seen = MixedPrecision(model, fp32_modules=patterns), ""
    x = torch.full((1, 4), 1 + 2.0**-12)  # Only fp32 tells this from one.
    with precision.autocast():
        for name, layer in layers.items():
            seen += name * (not torch.equal(layer(x), layer(torch.ones(1, 4))))
    assert seen == in_fp32


def test_a_layer_that_its_parent_applies_can_be_promoted():
    attention, x = nn.MultiheadAttention(4, 1), torch.randn(3, 4)
    with MixedPrecision(attention, fp32_modules=["out_proj"]).autocast():
        assert attention(x, x, x)[0].dtype is torch.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fp32_modules": ["tial"]}, "'tial', which matches no module"),
        ({"dtype": "fp8"}, "fp16, bf16, fp32"),
        ({"adam_eps": -1e-8}, "adam_eps is -1e-08"),
        ({"audit_evry": 1}, "did you mean audit_every"),
        ({"loss_scale": {"init": 0}}, "loss_scale.init"),
        ({"on_overflow": "ignore"}, "repair, skip, raise"),
        ({"optimizers": "adam"}, "expected an optimizer"),
        ({"modules": nn.Linear(2, 2).parameters()}, "expected a module"),
        ({"modules": nn.DataParallel(nn.Linear(2, 2))}, "DistributedDataParallel"),
        ({"policy": "bf16"}, "dtype='bf16'"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, message):
    with pytest.raises(SafetrainError, match=message):
        MixedPrecision(**{"modules": nn.Linear(2, 2), **arguments})


@pytest.mark.parametrize(("result", "message"), [(torch.ones(3), "mean"), (None, "NoneType")])
def test_a_function_that_returns_no_loss_is_refused(result, message):
    with pytest.raises(SafetrainError, match=message):
        Rig().precision.backward(lambda: result)


def test_a_policy_is_frozen_and_keywords_override_it():
    policy = Policy(dtype="FP16", audit_every=5)
    assert MixedPrecision(nn.ReLU(), policy=policy, dtype=torch.bfloat16).policy == Policy(
        dtype="bf16", audit_every=5
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.dtype = "fp32"


def test_state_survives_json_and_continues_identically():
    first, second = (Rig(loss_scale={"growth_interval": 3}) for _ in range(2))
    first.step(BEYOND_HALF)
    first.step(float("nan"))
    second.model.load_state_dict(first.model.state_dict())
    second.precision.load_state_dict(json.loads(json.dumps(first.precision.state_dict())))
    for _ in range(5):
        assert first.step(BEYOND_HALF) and second.step(BEYOND_HALF)
    assert second.precision.state_dict() == first.precision.state_dict()
    assert all(map(torch.equal, first.model.parameters(), second.model.parameters()))
    assert not second.events("promoted")


def test_state_holds_every_field_of_the_guards_records():
    for kind, stored in saved_state._FIELDS.items():
        assert {field.name for field in dataclasses.fields(kind)} - {"scale"} == set(stored)


def test_state_of_another_format_or_model_is_refused():
    rig = Rig()
    state = rig.precision.state_dict()
    with pytest.raises(SafetrainError, match="format version 3"):
        rig.precision.load_state_dict({**state, "format_version": 3})
    with pytest.raises(SafetrainError, match="'decoder'"):
        rig.precision.load_state_dict({**state, "promoted": ["decoder"]})


def test_a_half_model_gets_masters_for_what_it_trains():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).half()
    model[0].requires_grad_(False)
    nn.init.ones_(model[1].weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    precision, x = MixedPrecision(model, optimizer), torch.randn(8, 4)
    precision.backward(lambda: model(x).square().mean())
    assert precision.step()
    assert model[0].weight.dtype is torch.float16 and model[2].weight.dtype is torch.float32
    assert (model[1].weight - 1).abs().tolist() == pytest.approx([1e-5] * 4, rel=0.02)


@pytest.mark.parametrize(("setting", "eps"), [("auto", 1e-8), (None, 1e-8), (1e-4, 1e-4)])
def test_only_a_number_raises_the_eps_of_a_users_optimizer(setting, eps):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    MixedPrecision(model, optimizer, adam_eps=setting)
    assert optimizer.param_groups[0]["eps"] == eps


def unfreeze(model):
    model[0].requires_grad_(True)


def replace_storage(model):
    model[0].weight.data = torch.randn(8, 4)


def load_other_weights(model):
    model.load_state_dict({name: -value for name, value in model.state_dict().items()})


@pytest.mark.parametrize("edit", [unfreeze, replace_storage, load_other_weights])
def test_a_pass_sees_edits_to_the_model(edit):
    rig = Rig()
    rig.model[0].requires_grad_(False)
    rig.step()
    edit(rig.model)
    rig.twin[0].requires_grad_(rig.model[0].weight.requires_grad)
    rig.backward()
    assert rig.gradient_error() < 0.01


def prune_rows(model):
    """The weights keep their addresses."""
    for parameter in model[2].parameters():
        parameter.data = parameter.data[:1]
    model[4].weight.data = model[4].weight.data[:, :1]


@pytest.mark.parametrize(
    "edit",
    [
        prune_rows,
        lambda model: model.__delitem__(1),
        lambda model: model.__setitem__(3, nn.BatchNorm1d(32)),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(8, 4).tril())),
        lambda model: model[3].register_buffer("unused", torch.ones(1)),
        lambda model: model[0].register_parameter("bias", None),
        lambda model: nn.utils.parametrizations.weight_norm(model[2]),
    ],
)
def test_a_change_of_structure_is_seen_and_outlives_a_bad_batch(edit):
    rig = Rig()
    assert rig.step() and rig.step()
    edit(rig.model)
    rig.twin = copy.deepcopy(rig.model)
    assert not rig.step(float("nan"))
    torch.testing.assert_close(rig.model.state_dict(), rig.twin.state_dict(), rtol=0, atol=0)
    rig.model.zero_grad()
    rig.backward()
    assert rig.gradient_error() < 0.01 and not rig.precision.promoted


def test_an_added_module_can_be_promoted():
    rig = Rig()
    rig.step()
    rig.model.insert(0, nn.Linear(4, 4))
    rig.twin = copy.deepcopy(rig.model)
    rig.backward(BEYOND_HALF)
    assert rig.precision.promoted == ["0", "1"] and rig.gradient_error(BEYOND_HALF) < 0.01


def test_a_whole_loop_may_run_inside_autocast():
    inside, outside = Rig(), Rig()
    with inside.precision.autocast():
        for _ in range(3):
            inside.step()
        with torch.no_grad():
            output = inside.model(inside.x)
    for _ in range(3):
        outside.step()
    assert all(map(torch.equal, inside.model.parameters(), outside.model.parameters()))
    assert relative_error(output, outside.model(outside.x).detach()) < 0.01


def test_autocast_decorates_and_nests_and_leaves_nothing_on():
    rig = Rig()

    @rig.precision.autocast()
    def predict():
        with torch.autocast("cpu", enabled=False):
            plain = rig.model(rig.x)
            with rig.precision.autocast():
                return plain.dtype, rig.model(rig.x).dtype

    assert predict() == predict() == (torch.float32, torch.float16)
    assert not torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled()


def test_a_copy_taken_inside_a_pass_holds_nothing_of_safetrain():
    rig = Rig(fp32_modules=["0"])
    with rig.precision.autocast():
        duplicate, pickled = copy.deepcopy(rig.model), pickle.dumps(rig.model)
    assert b"safetrain" not in pickled and "forward" not in vars(rig.model[0])
    nn.init.zeros_(rig.model[0].weight)
    for each in (duplicate, pickle.loads(pickled)):
        assert torch.equal(each(rig.x), rig.twin(rig.x))


def test_extras_come_back_detached_and_in_fp32_whatever_their_container():
    @dataclasses.dataclass
    class Extras:
        output: torch.Tensor
        label: str

    rig = Rig()
    _, extras = rig.precision.backward(lambda: (rig.loss(), [{"a": Extras(rig.model(rig.x), "x")}]))
    record = extras[0]["a"]
    assert (record.output.dtype, record.output.requires_grad, record.label) == (
        torch.float32,
        False,
        "x",
    )


def test_saved_activations_take_half_the_bytes():
    def saved_bytes(dtype):
        model = nn.Sequential(*(m for _ in range(8) for m in (nn.Conv2d(8, 8, 1), nn.ReLU())))
        x, storages = torch.randn(2, 8, 32, 32), {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with safetrain.MixedPrecision(model, dtype=dtype).autocast(), hooks:
            assert model(x).requires_grad
        return sum(storages.values())

    assert saved_bytes("fp16") == saved_bytes("fp32") / 2


def decorated(inputs, outputs, device="cpu", **options):
    class Decorated(nn.Linear):
        @torch.autocast(device, **options)
        def forward(self, x):
            return super().forward(x)

    return Decorated(inputs, outputs)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_forward_decorated_for_torch_amp_runs_in_16_bits_and_can_be_repaired(device):
    rig = Rig(nn.Sequential(decorated(4, 8, device), nn.LayerNorm(8), nn.Linear(8, 1)))
    assert rig.step() and rig.precision.summary()["half_fraction"] == 1
    assert rig.step(BEYOND_HALF) and rig.precision.promoted == ["0"]


def test_a_decorated_forward_is_repaired_behind_a_graph_from_outside():
    rig = Rig(nn.Sequential(decorated(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)))
    fake = BEYOND_HALF * rig.x.requires_grad_()
    assert rig.precision.backward(lambda: rig.model(fake).mean()).isfinite()
    assert rig.precision.promoted == ["0"]


def test_a_decorated_forward_stays_in_16_bits_after_a_promotion_in_a_block():
    rig = Rig(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), decorated(8, 1)))
    for _ in range(2):
        with torch.no_grad(), rig.precision.autocast():
            assert rig.model(BEYOND_HALF * rig.x).dtype is torch.float16
    assert rig.precision.promoted == ["0"]


def test_a_forward_decorated_to_stay_out_of_autocast_does():
    rig = Rig(decorated(4, 1, enabled=False))
    rig.backward()
    assert rig.gradient_error() < 1e-6
