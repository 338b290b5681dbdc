import json
import math

import pytest
import torch
from torch import nn

import safetrain
from safetrain.errors import ConfigError
from tests.inference.models import (
    Angles,
    Lambda,
    Loud,
    around,
    assert_untouched_by,
    inputs,
    mlp,
    relative_error,
)


def by_name(diagnosis):
    return {module.name: module for module in diagnosis.modules}


@torch.no_grad()
def test_ranges_are_the_largest_over_all_examples():
    model, examples = mlp(), [inputs(), inputs(5), inputs(2)]
    diagnosis = safetrain.diagnose(model, examples)
    middle = by_name(diagnosis)["2"]
    largest = float(model[:3](inputs(5)).abs().max())
    assert middle.activation == pytest.approx(largest)
    assert middle.weight == max(float(each.abs().max()) for each in model[2].parameters())
    assert middle.headroom == pytest.approx(65504 / largest)
    assert by_name(diagnosis)["1"].weight is None
    assert diagnosis.first_overflow is None


@torch.no_grad()
def test_half_error_is_that_of_a_halved_model():
    model, x = Angles(), inputs()
    diagnosis, expected = safetrain.diagnose(model, [x]), model(x)
    error = relative_error(model.half()(x.half()), expected)
    assert diagnosis.half_error == pytest.approx(error, rel=0.2)
    assert diagnosis.first_overflow is None
    assert "to_half" in str(diagnosis)


@pytest.mark.parametrize("halved", [False, True])
def test_the_first_overflow_is_named(halved):
    model, x = (Loud().half(), inputs().half()) if halved else (Loud(), inputs())
    diagnosis = safetrain.diagnose(model, [x])
    overflow = diagnosis.first_overflow
    assert (overflow.module, overflow.operator) == ("loud", "linear")
    assert overflow.magnitude == pytest.approx(3e5, rel=0.01)
    assert diagnosis.half_error == math.inf
    assert [each.name for each in diagnosis.modules if each.headroom < 1] == ["loud"]
    assert "loud (linear)" in str(diagnosis)


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: x / (300 * x).pow(2).mean().sqrt(), "pow"),
        (lambda x: (20 * x).exp().log1p(), "exp"),
        (lambda x: x.mul_(1000).mul_(1000).sigmoid(), "mul_"),
        (lambda x: x.masked_fill(x < 0, -1e9).softmax(-1), "masked_fill"),
    ],
)
def test_an_overflow_is_found_inside_a_module_whose_output_is_small(function, operator):
    diagnosis = safetrain.diagnose(around(function), [inputs()])
    assert (diagnosis.first_overflow.module, diagnosis.first_overflow.operator) == ("1", operator)
    assert by_name(diagnosis)["1"].headroom > 100


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x / (300 * x.float()).pow(2).mean().sqrt()).type_as(x),
        lambda x: (50 * x + (x < 0).to(x.dtype) * torch.finfo(x.dtype).min).softmax(-1),
        lambda x: x.masked_fill(x < x.mean(-1, keepdim=True), -math.inf).softmax(-1),
    ],
)
def test_explicit_fp32_and_masks_are_no_overflows(function):
    assert safetrain.diagnose(around(function), [inputs()]).first_overflow is None


def test_an_input_or_a_statistic_may_be_what_overflows():
    assert safetrain.diagnose(mlp(), [inputs(1e5)]).first_overflow.operator == "input"
    model = nn.Sequential(nn.BatchNorm1d(8))
    model[0].running_var.fill_(1e6)
    assert str(safetrain.diagnose(model, [inputs()]).first_overflow) == (
        "0 (running_var), at 1,000,000"
    )
    assert safetrain.diagnose(model.half(), [inputs()]).first_overflow.magnitude == math.inf


def test_underflow_is_the_share_of_non_zero_outputs_that_round_to_zero():
    x = torch.tensor([0.0, 0.0, 1e-9, 1e-6, 1.0, -2.0])
    assert safetrain.diagnose(Lambda(torch.clone), [x]).modules[0].underflow == 0.25


def test_the_model_is_untouched():
    assert assert_untouched_by(safetrain.diagnose).half_error < 0.01


def test_a_long_table_keeps_the_modules_that_matter():
    model = nn.Sequential(*(nn.Identity() for _ in range(100)), Loud())
    lines = str(safetrain.diagnose(model, [inputs()])).splitlines()
    assert len(lines) < 50
    assert [line.split()[0] for line in lines if line.endswith("overflows")] == ["100.loud"]


def test_it_saves_as_strict_json_and_as_html(tmp_path):
    model = nn.Sequential()
    model.add_module("<b>", Loud())
    diagnosis = safetrain.diagnose(model, [inputs()])
    diagnosis.save(tmp_path / "new" / "d.json")
    saved = json.loads((tmp_path / "new" / "d.json").read_text(), parse_constant=pytest.fail)
    assert saved == diagnosis.to_dict()
    assert (saved["format_version"], saved["first_overflow"]["module"]) == (1, "<b>.loud")
    diagnosis.save(str(tmp_path / "d.html"))
    page = (tmp_path / "d.html").read_text()
    assert "&lt;b&gt;.loud (linear)" in page
    assert "<b>" not in page
    with pytest.raises(ConfigError, match=r"\.json or \.html"):
        diagnosis.save(tmp_path / "d.txt")


def test_a_model_that_cannot_run_shows_its_own_error_and_line():
    def picky(x):
        raise ValueError("a clip needs:\n  16 frames")

    with pytest.raises(safetrain.SafetrainError) as caught:
        safetrain.diagnose(around(picky), [inputs()])
    line = f"{__file__}:{picky.__code__.co_firstlineno + 1}"
    assert f"ValueError: a clip needs: 16 frames ({line}, in picky)" in str(caught.value)
    assert "model(float32[16, 8])" in str(caught.value)
    assert isinstance(caught.value.__cause__, ValueError)


def test_an_error_that_only_half_meets_is_shown():
    def only_fp32(x):
        assert x.dtype is torch.float32, "this kernel is for fp32"
        return x

    diagnosis = safetrain.diagnose(around(only_fp32), [inputs()])
    assert diagnosis.half_error == math.inf
    assert "model.half() fails with AssertionError: this kernel is for fp32" in str(diagnosis)
