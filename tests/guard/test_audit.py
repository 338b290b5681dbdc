import pytest
import torch

from safetrain import MixedPrecision
from safetrain.errors import PrecisionError
from tests.cases.healthy import HEALTHY
from tests.cases.models import CASES
from tests.guard.rigs import Rig


@pytest.mark.parametrize(("dtype", "seed"), [("fp16", 0), ("fp16", 1), ("bf16", 2)])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_is_left_alone(name, dtype, seed):
    torch.manual_seed(seed)
    model, batch = HEALTHY[name]()
    precision = MixedPrecision(model, dtype=dtype)
    assert precision.backward(lambda: model(*batch)).isfinite()
    assert {event.kind for event in precision.events} <= {"rescaled"}


@pytest.mark.parametrize(("every", "audited"), [(0, []), (3, [0, 3, 6]), (1000, [0])])
def test_audits_run_on_the_first_step_and_then_as_often_as_asked(every, audited):
    rig, steps = Rig(audit_every=every), []
    for step in range(7):
        rig.precision.backward(lambda step=step: steps.append(step) or rig.loss(weight=0.1))
    assert [step for step in range(7) if steps.count(step) > 1] == audited
    assert max(map(steps.count, steps)) <= 4


def test_each_optimizers_loss_is_audited():
    rig, case = Rig(), CASES["rotary_long_positions"]()
    optimizers = [rig.optimizer, case.optimizer(case.model.parameters())]
    precision = MixedPrecision({"healthy": rig.model, "rotary": case.model}, optimizers)
    precision.backward(rig.loss)
    precision.step(rig.optimizer)
    precision.backward(lambda: case.model(*case.batch))
    assert precision.promoted == ["rotary:self"]


def test_the_search_takes_few_passes_in_a_large_model():
    case, calls = CASES["rotary_long_positions"](), []
    idle = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(200))
    precision = MixedPrecision([idle, case.model])
    precision.backward(lambda: calls.append(1) or case.model(*case.batch))
    assert precision.promoted == ["1:self"] and len(calls) < 40
    (event,) = (event for event in precision.events if event.kind == "promoted")
    assert event.operator in ("sin", "cos") and "wrong in fp16" in event.message


def test_a_mismatch_obeys_on_overflow():
    case = CASES["ssim_variance_cancellation"]()
    skipping = MixedPrecision(case.model, on_overflow="skip")
    skipping.backward(lambda: case.model(*case.batch))
    assert not skipping.promoted and "audit" in {event.kind for event in skipping.events}
    with pytest.raises(PrecisionError, match="the root module"):
        MixedPrecision(case.model, on_overflow="raise").backward(lambda: case.model(*case.batch))


def test_an_audit_that_runs_out_of_memory_is_skipped():
    rig = Rig()

    def loss():
        if rig.model(rig.x).dtype is torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return rig.loss()

    rig.precision.backward(loss)
    assert rig.gradient_error() < 0.01 and len(rig.events("audit_skipped")) == 1
