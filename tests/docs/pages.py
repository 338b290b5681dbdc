"""The code blocks of README.md and docs/."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(*languages):
    """Each block's place, as ``PAGE:LINE``, and its code."""
    for page in PAGES:
        text = page.read_text()
        for block in re.finditer(r"^ *```(\w*)\n(.*?)```", text, re.DOTALL | re.MULTILINE):
            if block[1] in languages:
                line = text.count("\n", 0, block.start()) + 1
                yield f"{page.name}:{line}", textwrap.dedent(block[2])
