"""Where there is no graph to be had, a step is ``backward``."""

import logging

import pytest

from safetrain.errors import ConfigError
from tests.capture.twins import Run, both, squared_error


def test_on_a_cpu_a_step_is_backward_and_says_nothing(caplog):
    caplog.set_level(logging.INFO, "safetrain")
    assert not both(lambda run: run.train(6), device="cpu").precision.captured_batches
    assert "graph" not in caplog.text


def test_a_loss_is_refused_in_the_place_of_its_function():
    with pytest.raises(ConfigError, match="needs a function that returns the loss, but got float"):
        Run(squared_error, captured=False, device="cpu").precision.capture(1.0)
