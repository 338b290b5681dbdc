"""Self-contained HTML pages. All text is escaped unless it is ``Markup``."""

import html
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

FORMAT_VERSION = 1
# Even if text did slip through as markup, it could neither run nor fetch anything.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_VOID_TAGS = ("img", "meta")


class Markup(str):
    """Finished HTML."""


def element(tag: str, /, *children: object, **attributes: object) -> Markup:
    """``<tag>`` around its children. None is left out; write ``class_`` and ``text_anchor``."""
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    if tag in _VOID_TAGS:
        return Markup(f"<{tag}{pairs}>")
    inside = "".join(
        child if isinstance(child, Markup) else html.escape(str(child))
        for child in children
        if child is not None
    )
    return Markup(f"<{tag}{pairs}>{inside}</{tag}>")


def number(value: object) -> str:
    """A number as people read it, to about five digits. Anything else is shown as it is."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if isinstance(value, int) or 1e4 <= abs(value) < 1e9:
        return f"{round(value):,}"
    return f"{value:.5g}".replace("e+", "e").replace("e0", "e").replace("e-0", "e-")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int] = ()
) -> Markup:
    """A table. Columns whose indices are in ``numeric`` are formatted and aligned as numbers."""

    def line(tag: str, cells: Sequence[object]) -> Markup:
        return element(
            "tr",
            *(
                element(tag, cell if isinstance(cell, str) else number(cell), class_="number")
                if index in numeric
                else element(tag, cell)
                for index, cell in enumerate(cells)
            ),
        )

    head = element("thead", line("th", header))
    body = element("tbody", *(line("td", row) for row in rows))
    return element("div", element("table", head, body), class_="card scroll")


def tiles(figures: Iterable[tuple[str, object]]) -> Markup:
    """A row of headline figures, each under its label."""
    cards = (
        element("div", element("dt", label), element("dd", number(value)), class_="card")
        for label, value in figures
    )
    return element("dl", *cards, class_="tiles")


def range_bar(magnitude: float, limit: float) -> Markup:
    """How much of a range a magnitude takes: 20 doublings end at ``limit``."""
    used = magnitude / limit if math.isfinite(magnitude) else math.inf
    share = min(1.0, max(0.01, 1 + math.log2(used) / 20)) if used > 0 else 0.0
    level = "bad" if used >= 1 else "warn" if used > 1 / 8 else "good"
    return element("div", element("div", class_=level, style=f"width:{share:.1%}"), class_="bar")


def section(title: str, *children: object, note: str | None = None) -> Markup:
    """A titled part of a page."""
    return element("section", element("h2", title), note and element("p", note), *children)


def page(title: str, subtitle: str, *children: object) -> Markup:
    """A whole document that needs no other file."""
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", name="safetrain-format-version", content=FORMAT_VERSION),
        element("title", title),
        element("style", Markup(style)),
    )
    brand = element("div", "safetrain", class_="brand")
    header = element("header", brand, element("h1", title), element("p", subtitle))
    body = element("body", element("main", header, *children))
    return Markup("<!DOCTYPE html>\n" + element("html", head, body, lang="en") + "\n")
