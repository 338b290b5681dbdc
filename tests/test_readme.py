"""The README's snippets run, and the docs' links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from safetrain import guard_of

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_python_snippet_trains_a_model_that_overflows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1))
    x = torch.randn(16, 4)
    x, y, criterion = 1e6 * x, x[:, :1], torch.nn.MSELoss()
    names = {"model": model, "criterion": criterion, "loader": [(x, y)] * 30}
    names["optimizer"] = torch.optim.Adam(model.parameters(), lr=0.02)
    before = criterion(model(x), y)
    for snippet in blocks("python"):
        exec(snippet, names)
    assert guard_of(model).promoted == ["0"]
    assert criterion(model(x), y) < before / 2


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
            assert anchor in slugs, f"{path}#{anchor}"
