import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from safetrain.errors import ConfigError
from safetrain.recipes.super_resolution.data.images import to_tensor
from safetrain.recipes.super_resolution.models import EDSR
from safetrain.recipes.super_resolution.weights import load_weights
from tests.recipes.super_resolution.samples import photo, tiny

MEAN = torch.tensor([0.4488, 0.4371, 0.4040])
PICTURE = to_tensor(photo(24, 24))[None]
# Each convolution's role in the reference below, and its name in each layout.
OFFICIAL = {
    "head": "head.0", "after": "body.2", "up": "tail.0.{}", "last": "tail.1",
    "edsr first": "body.{}.body.0", "edsr second": "body.{}.body.2",
    "rcan first": "body.{}.body.{}.body.0", "rcan second": "body.{}.body.{}.body.2",
    "squeeze": "body.{}.body.{}.body.3.conv_du.0", "excite": "body.{}.body.{}.body.3.conv_du.2",
    "group": "body.{}.body.3",
}  # fmt: skip
BASICSR = {
    "head": "conv_first", "after": "conv_after_body", "up": "upsample.{}", "last": "conv_last",
    "edsr first": "body.{}.conv1", "edsr second": "body.{}.conv2",
    "rcan first": "body.{}.residual_group.{}.rcab.0",
    "rcan second": "body.{}.residual_group.{}.rcab.2",
    "squeeze": "body.{}.residual_group.{}.rcab.3.attention.1",
    "excite": "body.{}.residual_group.{}.rcab.3.attention.3",
    "group": "body.{}.conv",
}  # fmt: skip


def reference(architecture, names):
    """Random x4 weights for ``tiny``'s shapes, and the paper's result for ``PICTURE`` with them."""
    torch.manual_seed(1)
    state = {}

    def conv(x, role, *indices, outputs=8, size=3):
        layer = nn.Conv2d(x.shape[1], outputs, size, padding="same")
        state.update(layer.state_dict(prefix=names[role].format(*indices) + "."))
        return layer(x)

    def edsr_block(x, i):
        return x + 0.5 * conv(conv(x, "edsr first", i).relu(), "edsr second", i)

    def rcan_group(x, i):
        y = x
        for j in range(3):
            z = conv(conv(y, "rcan first", i, j).relu(), "rcan second", i, j)
            gate = conv(z.mean((2, 3), keepdim=True), "squeeze", i, j, outputs=4, size=1).relu()
            y = y + z * conv(gate, "excite", i, j, size=1).sigmoid()
        return x + conv(y, "group", i)

    stage = edsr_block if architecture == "edsr" else rcan_group
    x = conv(255 * (PICTURE - MEAN.view(3, 1, 1)), "head")
    x = x + conv(stage(stage(x, 0), 1), "after")
    for index in (0, 2):
        x = F.pixel_shuffle(conv(x, "up", index, outputs=32), 2)
    return state, conv(x, "last", outputs=3) / 255 + MEAN.view(3, 1, 1)


def mean_shifts(pixel_range):
    identity = torch.eye(3).view(3, 3, 1, 1)
    return {
        "sub_mean.weight": identity, "sub_mean.bias": -pixel_range * MEAN,
        "add_mean.weight": identity, "add_mean.bias": pixel_range * MEAN,
    }  # fmt: skip


def saved(tmp_path, content):
    torch.save(content, tmp_path / "weights.pt")
    return tmp_path / "weights.pt"


@pytest.mark.parametrize("architecture", ["edsr", "rcan"])
@pytest.mark.parametrize(
    ("names", "pack"),
    [
        (OFFICIAL, lambda state: state | mean_shifts(255)),
        (OFFICIAL, lambda state: {f"module.{key}": value for key, value in state.items()}),
        (BASICSR, lambda state: {"params": state}),
        (BASICSR, lambda state: {"params": {k: -v for k, v in state.items()}, "params_ema": state}),
    ],
)
def test_published_layouts_give_the_papers_result(tmp_path, architecture, names, pack):
    state, expected = reference(architecture, names)
    model = tiny(architecture, scale=4)
    load_weights(model, saved(tmp_path, pack(state)))
    torch.testing.assert_close(model(PICTURE), expected)


def test_swinirs_stored_index_and_mask_are_not_weights(tmp_path):
    trained, model = tiny("swinir", seed=1), tiny("swinir")
    block = "layers.0.residual_group.blocks.1"
    constants = {
        f"{block}.attn.relative_position_index": torch.zeros(64, 64, dtype=torch.long),
        f"{block}.attn_mask": torch.zeros(64, 64, 64),
    }
    load_weights(model, saved(tmp_path, {"params": trained.state_dict() | constants}))
    assert torch.equal(model(PICTURE), trained(PICTURE))


def test_safetensors_and_torchs_old_format_load(tmp_path):
    trained = tiny("edsr", seed=1)
    safetensors.torch.save_file(trained.state_dict(), tmp_path / "new.safetensors")
    torch.save(trained.state_dict(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch_reads_it = torch.__version__ < "2.14"  # Later ones may refuse it without unpickling.
    for name in ("new.safetensors", "old.pt")[: 1 + torch_reads_it]:
        model = tiny("edsr")
        load_weights(model, tmp_path / name)
        assert torch.equal(model(PICTURE), trained(PICTURE))


@pytest.mark.parametrize("architecture", ["edsr", "rcan", "swinir"])
@pytest.mark.parametrize(("old", "new"), [(2, 4), (2, 3), (4, 2), (4, 8)])
def test_a_fine_tune_at_another_scale_keeps_the_weights(tmp_path, architecture, old, new):
    trained, model = tiny(architecture, old, seed=1).state_dict(), tiny(architecture, new)
    path = saved(tmp_path, trained)
    with pytest.raises(ConfigError, match=f"recipe={architecture} model.scale={old} model.width=8"):
        load_weights(model, path)
    load_weights(model, path, any_scale=True)
    for key, tensor in model.state_dict().items():
        if key.startswith(("tail.0.0", "upsample")):
            # The first sub-pixel of the first channel lies in a corner at either scale.
            assert torch.cosine_similarity(tensor[0].ravel(), trained[key][0].ravel(), 0) > 0.9
        elif key in trained:
            assert torch.equal(tensor, trained[key])


@pytest.mark.parametrize("architecture", ["edsr", "rcan", "swinir"])
@pytest.mark.parametrize(("old", "new"), [(1, 2), (2, 1), (8, 3)])
def test_a_fine_tune_at_a_far_scale_keeps_the_body(tmp_path, architecture, old, new):
    trained, model = tiny(architecture, old, seed=1).state_dict(), tiny(architecture, new)
    load_weights(model, saved(tmp_path, trained), any_scale=True)
    for key, tensor in model.state_dict().items():
        assert key.startswith(("tail.0", "upsample")) or torch.equal(tensor, trained[key])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("body.1.body.0.bias"), "it lacks body.1.body.0.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "the model has no extra"),
        (lambda state: state["tail.1.bias"].fill_(torch.nan), "tail.1.bias has NaN"),
        (lambda state: state.update(mean_shifts(1)), "set model.pixel_range"),
        (lambda state: state.update(EDSR(2, 8, 3).state_dict()), "model.blocks=3"),
        (lambda state: state.update(EDSR(3, 6, 2).state_dict()), "model.width=6"),
        (lambda state: state.update(epoch=3), "holds no state dict"),
        (lambda state: state.clear(), "it is not an EDSR"),
    ],
)
def test_weights_that_do_not_fit_are_refused_with_the_reason(tmp_path, change, message):
    state = tiny("edsr").state_dict()
    change(state)
    with pytest.raises(ConfigError, match=message):
        load_weights(tiny("edsr"), saved(tmp_path, state), any_scale=True)


def test_a_pickled_model_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="could run code"):
        load_weights(tiny("edsr"), saved(tmp_path, tiny("edsr")))


def test_a_truncated_file_is_refused(tmp_path):
    path = saved(tmp_path, tiny("edsr").state_dict())
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ConfigError, match="damaged"):
        load_weights(tiny("edsr"), path)
