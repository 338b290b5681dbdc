from pathlib import Path

import pytest

from tests.launching import TORCHRUN, python


@pytest.mark.slow
def test_compact_weights_under_ddp_and_16_bit_gathers_under_fsdp(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    assert python(*TORCHRUN, script, tmp_path / "run").stdout.count("holds") == 60
