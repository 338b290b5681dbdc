import torch

from safetrain.runtime.tensors import to_host


def test_scalars_of_mixed_dtypes_reach_the_host_in_their_order():
    dtypes = [torch.float16, torch.float32, torch.float16, torch.float64, torch.float32]
    values = [1.0, 2.0**100, float("inf"), 1e300, -2.0]
    scalars = [torch.tensor(x, dtype=dtype) for x, dtype in zip(values, dtypes, strict=True)]
    assert to_host(scalars) == values
