"""Healthy runs get the gradients that torch.amp would give, and hear nothing.

The modules that build them also run as scripts, over as many seeds as one likes.
"""

import pytest

from tests.cases import generated, ordinary
from tests.cases.doors import DOORS

WAYS = [(door, dtype) for door in DOORS for dtype in ("fp16", "bf16")]


@pytest.mark.parametrize(("door", "dtype"), WAYS)
@pytest.mark.parametrize("name", ordinary.ORDINARY)
def test_an_ordinary_model_is_neither_harmed_nor_alarmed(name, door, dtype):
    assert ordinary.judged(name, door, dtype, seed=0) == (0, [])


@pytest.mark.parametrize(("door", "dtype"), WAYS)
@pytest.mark.parametrize("seed", range(24))
def test_a_generated_run_is_neither_harmed_nor_alarmed(seed, door, dtype):
    built, harm, alarms = generated.judged(seed, door, dtype)
    assert (harm, alarms) == (0, []), built
