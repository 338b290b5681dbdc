import pytest

from tests.training import toy


@pytest.fixture(autouse=True, scope="module")
def no_charts():
    """``tests/docs/test_commands.py`` runs the recipes with theirs."""
    with pytest.MonkeyPatch.context() as patch:
        toy.leave_out_charts(patch)
        yield
