import math

import torch

from safetrain.compact import bits


def test_every_fp32_number_survives_and_its_high_half_is_a_nearest_one():
    generator = torch.Generator().manual_seed(0)
    anything = torch.randint(-(2**31), 2**31, (2**18,), generator=generator).int()
    highs = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    edges = [highs | low for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]
    wide = torch.cat([anything, *edges]).view(torch.float32)
    high, is_nan = bits.narrowed(wide), wide.isnan()
    assert torch.equal(high.isnan(), is_nan) and torch.equal(bits.master(high).isnan(), is_nan)
    assert torch.equal(
        bits.master(high).view(torch.int32)[~is_nan], wide.view(torch.int32)[~is_nan]
    )
    usual = wide.abs() < 3e38
    distances = ((each.double() - wide.double()).abs()[usual] for each in (high, wide.bfloat16()))
    assert torch.equal(*distances)


def test_a_write_that_knows_no_low_bits_is_off_by_a_rounding_at_most():
    for value in (0.0, -0.0, 1.0, -3.0):
        high = bits.narrowed(torch.randn(1000, generator=torch.Generator().manual_seed(0)))
        high.fill_(value)
        assert all(math.isclose(x, value, rel_tol=2**-8, abs_tol=1e-38) for x in bits.master(high))
