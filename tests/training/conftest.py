import pytest

from tests.training import toy


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    toy.leave_out_charts(monkeypatch)
