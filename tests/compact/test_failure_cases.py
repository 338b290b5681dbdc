"""Models that are built to fail in 16 bits are repaired with compact weights too."""

import functools

import pytest

from tests.cases import judge
from tests.cases.doors import DOORS
from tests.cases.suites import MODELS

ENGINES = "MixedPrecision bf16", "wrap fp16", "wrap bf16", "MixedPrecision fp16"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine"), [(name, ENGINES[i % 4]) for i, name in enumerate(MODELS)]
)
def test_a_case_follows_fp32(name, engine, monkeypatch):
    for door, make in dict(DOORS).items():
        monkeypatch.setitem(DOORS, door, functools.partial(make, weights="compact"))
    build, most_promoted = MODELS[name]
    assert len(judge.follows_fp32(build, engine).promoted) <= most_promoted
