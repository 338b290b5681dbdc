"""The results so far, kept on disk as JSON and as Markdown."""

import collections
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


class Results:
    """A job is a case, named ``suite/name/door``, or a model's timing, named ``mode/model``."""

    def __init__(self, folder: Path, hardware: str, jobs: Iterable[str]) -> None:
        self.folder, self.hardware = folder, hardware
        self.jobs: dict[str, dict[str, Any]] = {name: {"outcome": "not run"} for name in jobs}
        self.rows: list[dict[str, Any]] = []
        self._save()

    def finish(self, job: str, outcome: dict[str, Any]) -> None:
        self.jobs[job] = outcome
        if outcome["outcome"] != "held":
            print(f"{job}: {outcome.get('error', outcome['outcome'])}", flush=True)
        self._save()

    def add_row(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        print(_line(_timing_cells(row)), flush=True)
        self._save()

    def all_held(self) -> bool:
        held = all(job["outcome"] == "held" for job in self.jobs.values())
        return held and not any("error" in row for row in self.rows)

    def markdown(self) -> str:
        sections = [self.hardware, self._failures(), self._cases(), self._timings()]
        return "\n\n".join(filter(None, sections)) + "\n"

    def _cases(self) -> str:
        counts: dict[tuple[str, str], collections.Counter[str]] = {}
        for name, job in self.jobs.items():
            if name.count("/") == 2:
                suite, _, door = name.split("/")
                counts.setdefault((suite, door), collections.Counter())[job["outcome"]] += 1
        rows = [
            (*key, f"{n['held']} of {n.total()}", n["failed"], n["cut short"] + n["not run"])
            for key, n in counts.items()
        ]
        return _table(("cases", "through", "hold", "fail", "unfinished"), rows)

    def _timings(self) -> str:
        header = ("model", "mode", "contender", "step", "against amp-fp16", "peak memory")
        rows = sorted(self.rows, key=lambda row: (row["model"], row["mode"] != "eager"))
        return _table((*header, "audited step", "in 16 bits"), list(map(_timing_cells, rows)))

    def _failures(self) -> str:
        rows = [
            (name, job.get("error", job["outcome"]))
            for name, job in self.jobs.items()
            if job["outcome"] in ("failed", "cut short")
            or (job["outcome"] == "not run" and name.count("/") == 1)
        ]
        return _table(("did not hold", "why"), rows)

    def _save(self) -> None:
        data = {"hardware": self.hardware, "timings": self.rows, "jobs": self.jobs}
        for kind, text in {"json": json.dumps(data, indent=1), "md": self.markdown()}.items():
            partial = self.folder / "results.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(partial.with_suffix(f".{kind}"))


def _timing_cells(row: dict[str, Any]) -> list[str]:
    cells = [row["model"], row["mode"], row["contender"]]
    if "error" in row:
        return [*cells, row["error"], "", "", "", ""]
    peak = f"{row.get('peak_ratio', 1):.2f} ({_mebibytes(row['peak_bytes'])})"
    cells += [f"{row['ms']:,.1f} ms", f"{row['ratio']:.3f}", peak]
    if "audited_ms" not in row:
        return [*cells, "", ""]
    audited = f"{row['audited_ms']:,.0f} ms, {_mebibytes(row['audited_peak_bytes'])}"
    return [*cells, audited, f"{row['half_fraction']:.1%}"]


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def _line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def _table(header: Sequence[str], rows: Sequence[Iterable[object]]) -> str:
    return "\n".join(map(_line, [header, ["---"] * len(header), *rows])) if rows else ""
