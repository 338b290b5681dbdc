import pytest

from safetrain import MixedPrecision
from tests.cases import judge
from tests.cases.models import CASES
from tests.cases.suites import ALL_CASES
from tests.cases.usage import USAGE_CASES

SLOW = (
    "deep_chaotic_network_stays_in_16_bits",
    "one_outlier_is_forgotten",
    "small_loss_switched_on_after_warm_up",
    "zero_initialised_gate_hides_angles",
)


def on_the_cpu(name):
    return pytest.param(name, marks=[pytest.mark.slow] * any(each in name for each in SLOW))


@pytest.mark.parametrize(
    "name", [on_the_cpu(name) for name in ALL_CASES if not name.startswith("device/")]
)
def test_a_case_holds(name):
    ALL_CASES[name]("cpu")


@pytest.mark.parametrize("name", USAGE_CASES)
def test_a_training_loop_matches_plain_pytorch(name):
    USAGE_CASES[name](MixedPrecision)


def test_the_judge_fails_a_model_that_torch_amp_breaks():
    with pytest.raises(AssertionError, match="cosine"):
        judge.follows_fp32(CASES["rotary_long_positions"], "torch.amp fp16")
