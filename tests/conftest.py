import pytest
import torch


@pytest.fixture(autouse=True)
def _distributions_validate():
    """torch.compile turns validation off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)
