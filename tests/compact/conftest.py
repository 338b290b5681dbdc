import pytest
import torch


@pytest.fixture(autouse=True)
def nothing_said(monkeypatch):
    monkeypatch.setattr("safetrain.compact.callers._said", set())


@pytest.fixture(autouse=True)
def uncompiled_update(request):
    """Compiling Adam's kernel takes seconds, so only the tests that are about it do."""
    if request.module.__name__.endswith("test_kernel"):
        yield
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("safetrain.compact.kernels._uncompiled", {"cpu", "cuda"})
            yield
    torch.manual_seed(0)
