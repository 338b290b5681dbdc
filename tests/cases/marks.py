"""The cases that train for hundreds of steps."""

import pytest

LONG = (
    "deep_chaotic_network_stays_in_16_bits",
    "one_outlier_is_forgotten",
    "sine_network_fits_a_signal",
    "small_loss_switched_on_after_warm_up",
    "zero_initialised_gate_hides_angles",
)


def marked(name):
    return pytest.param(name, marks=[pytest.mark.slow] * any(each in name for each in LONG))
