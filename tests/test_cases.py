import pytest

from safetrain import MixedPrecision
from tests.cases import judge
from tests.cases.controls import CONTROLS
from tests.cases.models import CASES
from tests.cases.more_models import MORE_CASES
from tests.cases.usage import USAGE_CASES


@pytest.mark.parametrize("name", CASES)
def test_a_model_that_breaks_in_fp16_follows_fp32(name):
    assert len(judge.follows_fp32(CASES[name], "safetrain").promoted) <= 4


@pytest.mark.parametrize("name", MORE_CASES)
def test_a_repair_is_as_small_as_the_fault(name):
    build, most_promoted = MORE_CASES[name]
    assert len(judge.follows_fp32(build, "safetrain").promoted) <= most_promoted


@pytest.mark.parametrize("name", CONTROLS)
def test_a_healthy_pattern_promotes_nothing(name):
    assert judge.follows_fp32(CONTROLS[name], "safetrain").promoted == []


@pytest.mark.parametrize("name", USAGE_CASES)
def test_a_training_loop_matches_plain_pytorch(name):
    USAGE_CASES[name](MixedPrecision)


def test_the_judge_fails_a_model_that_torch_amp_breaks():
    with pytest.raises(AssertionError, match="cosine"):
        judge.follows_fp32(CASES["rotary_long_positions"], "torch.amp fp16")
