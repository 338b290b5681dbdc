"""Every case that runs on either device, by ``suite/name/door``, as a function of the device."""

import functools

import torch

import safetrain
from tests.cases import judge
from tests.cases.accuracy import ACCURACY_CASES
from tests.cases.controls import CONTROLS
from tests.cases.device import DEVICE_CASES
from tests.cases.doors import DOORS
from tests.cases.harm import HARM_CASES
from tests.cases.models import CASES
from tests.cases.more_models import MORE_CASES
from tests.cases.replay import INSIDE_A_CALL, REPLAY_CASES
from tests.cases.wrap import WRAP_CASES

# By name: the builder, and the most places that may be promoted.
MODELS = {
    **{name: (build, 4) for name, build in CASES.items()},
    **{name: (build, 0) for name, build in CONTROLS.items()},
    **MORE_CASES,
}
# The loss amplifies a rounding error that looks like any other from inside a wrapped call.
IN_THE_LOSS = {"narrow_gaussian_policy[bf16]"}


def _on_cuda(case, mixed, device):
    torch.manual_seed(0)
    case(mixed)


def _model(name, door, device):
    build, most_promoted = MODELS[name]
    promoted = judge.follows_fp32(build, f"{door} fp16", device).promoted
    assert len(promoted) <= most_promoted, f"promoted {promoted}"


def _loop(case, subject, device):
    if device == "cpu":  # A default device is a function mode, which few users' loops are under.
        return case(subject)
    with torch.device(device):
        return case(subject)


def _cases():
    for name, case in DEVICE_CASES.items():
        for door, mixed in DOORS.items():
            yield f"device/{name}/{door}", functools.partial(_on_cuda, case, mixed)
    for name in MODELS:
        for door in DOORS:
            yield f"models/{name}/{door}", functools.partial(_model, name, door)
    for name, case in WRAP_CASES.items():
        yield f"wrap/{name}/wrap", functools.partial(_loop, case, lambda m: safetrain.wrap(m))
    for name, case in HARM_CASES.items():
        yield f"harm/{name}/wrap", functools.partial(_loop, case, safetrain.wrap)
    for suite, cases in {"replay": REPLAY_CASES, "accuracy": ACCURACY_CASES}.items():
        for name, case in cases.items():
            for door, mixed in DOORS.items():
                is_outside = (
                    name in IN_THE_LOSS if suite == "accuracy" else name not in INSIDE_A_CALL
                )
                if door != "wrap" or not is_outside:
                    yield f"{suite}/{name}/{door}", functools.partial(_loop, case, mixed)


ALL_CASES = dict(_cases())
