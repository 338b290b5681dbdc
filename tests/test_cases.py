import pytest

from safetrain import MixedPrecision
from tests.cases import judge
from tests.cases.marks import marked
from tests.cases.models import CASES
from tests.cases.suites import ALL_CASES
from tests.cases.usage import USAGE_CASES


@pytest.mark.parametrize(
    "name", [marked(name) for name in ALL_CASES if not name.startswith("device/")]
)
def test_a_case_holds(name):
    ALL_CASES[name]("cpu")


@pytest.mark.parametrize("name", USAGE_CASES)
def test_a_training_loop_matches_plain_pytorch(name):
    USAGE_CASES[name](MixedPrecision)


def test_the_judge_fails_a_model_that_torch_amp_breaks():
    with pytest.raises(AssertionError, match="cosine"):
        judge.follows_fp32(CASES["rotary_long_positions"], "torch.amp fp16")
