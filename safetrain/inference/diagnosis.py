"""What ``diagnose`` found, as records, a table, JSON and HTML."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain import html
from safetrain.errors import ConfigError
from safetrain.inference import files
from safetrain.inference.magnitudes import FP16_MAX, MARGIN

FORMAT_VERSION = 1
_COLUMNS = ("module", "activation", "weight", "headroom", "underflow")
_PRINTED_ROWS = 40
_NOTICEABLE_ERROR = 0.01


@dataclass(frozen=True)
class ModuleRange:
    """One module's magnitudes. ``activation`` is None if it returned no floating tensor."""

    name: str
    activation: float | None
    weight: float | None
    headroom: float  # Below 1, it does not fit in fp16.
    underflow: float


@dataclass(frozen=True)
class Overflow:
    """Where a value first passes 65,504 in ``model.half()``, and how large it is in fp32."""

    module: str
    operator: str
    magnitude: float

    def __str__(self) -> str:
        size = "is infinite" if math.isinf(self.magnitude) else f"at {html.number(self.magnitude)}"
        return f"{self.module} ({self.operator}), {size}"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """How a model fits fp16. ``half_error`` is the relative error of ``model.half()``."""

    model: str
    examples: int
    modules: list[ModuleRange]  # In the order in which they finish.
    first_overflow: Overflow | None
    half_error: float
    half_failure: str | None = None  # The error that ``model.half()`` raises.

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON, in which an infinite number is None."""
        record = dataclasses.asdict(self, dict_factory=_finite_dict)
        return {"format_version": FORMAT_VERSION, **record}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a ``.json`` file or a self-contained ``.html`` page."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".json", ".html"):
            raise ConfigError(f"cannot save a diagnosis as {path}; end the name in .json or .html")
        text = self._page() if suffix == ".html" else json.dumps(self.to_dict(), indent=2) + "\n"
        files.write_bytes(path, text.encode(errors="replace"))

    def __repr__(self) -> str:
        shown = self._most_telling()
        rows = [_COLUMNS, *map(_cells, shown)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        for index, module in enumerate(shown, start=1):
            lines[index] += "  overflows" if module.headroom < 1 else ""
        if hidden := len(self.modules) - len(shown):
            lines.append(f"... and {hidden} more modules, in .modules and in a saved report")
        return "\n".join([*lines, "", *self._findings()])

    def _most_telling(self) -> list[ModuleRange]:
        first = self.first_overflow and self.first_overflow.module
        ranked = sorted(
            self.modules, key=lambda each: (each.name != first, each.underflow < 0.5, each.headroom)
        )
        names = {each.name for each in ranked[:_PRINTED_ROWS]}
        return [each for each in self.modules if each.name in names]

    def _findings(self) -> list[str]:
        if self.half_failure:
            outcome = f"model.half() fails with {self.half_failure}."
        elif math.isinf(self.half_error):
            outcome = "model.half() gives NaN or inf."
        else:
            outcome = f"model.half() has a relative error of {self.half_error:.2g} against fp32."
        cause = "No operator overflows in fp16."
        if self.first_overflow:
            cause = f"The first overflow in fp16 is in {self.first_overflow}."
        tight = any(each.headroom < MARGIN for each in self.modules)
        if self.first_overflow or tight or self.half_error > _NOTICEABLE_ERROR:
            return [cause, outcome, "safetrain.to_half keeps in fp32 the modules that need it."]
        return [cause, outcome]

    def _page(self) -> str:
        least = min((each.headroom for each in self.modules), default=math.inf)
        error = "not finite" if math.isinf(self.half_error) else f"{self.half_error:.2g}"
        figures = [
            ("Modules beyond fp16's range", sum(each.headroom < 1 for each in self.modules)),
            ("Least headroom", _times(least)),
            ("Error of model.half()", error),
        ]
        return html.render(
            "diagnosis.html",
            title=f"{self.model} in fp16",
            subtitle=f"Measured on {self.examples} example{'s' if self.examples > 1 else ''}",
            figures=figures,
            findings=self._findings(),
            columns=_COLUMNS[1:],
            rows=[(each.name, _largest(each), _cells(each)[1:]) for each in self.modules],
            limit=FP16_MAX,
        )


def _cells(module: ModuleRange) -> tuple[str, ...]:
    sizes = (html.number(module.activation), html.number(module.weight))
    return module.name, *sizes, _times(module.headroom), f"{module.underflow:.1%}"


def _largest(module: ModuleRange) -> float:
    return max(module.activation or 0.0, module.weight or 0.0)


def _times(headroom: float) -> str:
    if math.isinf(headroom):
        return ""
    return f"{headroom:,.0f}x" if 100 <= headroom < 1e9 else f"{headroom:.3g}x"


def _finite_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in pairs
    }
