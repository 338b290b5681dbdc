"""Self-contained HTML pages, from the Jinja templates in ``templates/``. All text is escaped."""

import math
from typing import Any

import jinja2

FORMAT_VERSION = 1


def render(template: str, **values: Any) -> str:
    """A whole document that needs no other file."""
    return _TEMPLATES.get_template(template).render(format_version=FORMAT_VERSION, **values)


def number(value: object) -> str:
    """A number as people read it, to about five digits. Anything else is shown as it is."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if isinstance(value, int) or 1e4 <= abs(value) < 1e9:
        return f"{round(value):,}"
    return f"{value:.5g}".replace("e+", "e").replace("e0", "e").replace("e-0", "e-")


def _range_used(magnitude: float, limit: float) -> tuple[float, str]:
    """How much of a bar a magnitude fills, where 20 doublings end at ``limit``, and its colour."""
    used = magnitude / limit if math.isfinite(magnitude) else math.inf
    share = min(1.0, max(0.01, 1 + math.log2(used) / 20)) if used > 0 else 0.0
    return share, "bad" if used >= 1 else "warn" if used > 1 / 8 else "good"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("safetrain"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(number=number, range_used=_range_used)
