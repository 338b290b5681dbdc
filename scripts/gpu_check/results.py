"""The results so far, kept on disk as JSON and as Markdown."""

import collections
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]


class Results:
    """A job is named ``part/name``, or ``part/name/door``. Those that time give rows of a table."""

    def __init__(self, folder: Path, hardware: str, jobs: Iterable[str]) -> None:
        self.folder, self.hardware = folder, hardware
        self.jobs: dict[str, Row] = {name: {"outcome": "not run"} for name in jobs}
        self.tables: dict[str, list[Row]] = {name: [] for name in _CELLS}
        self._save()

    def finish(self, job: str, outcome: Row) -> None:
        self.jobs[job] = outcome
        if outcome["outcome"] != "held":
            print(_line([job, outcome["outcome"], outcome.get("error", "")]), flush=True)
        self._save()

    def add_row(self, table: str, row: Row) -> None:
        self.tables[table].append(row)
        print(_line(_CELLS[table](row).values()), flush=True)
        self._save()

    def exit_status(self) -> int:
        outcomes = {job["outcome"] for job in self.jobs.values()}
        return 1 if "failed" in outcomes else 3 if outcomes - {"held", "skipped"} else 0

    def markdown(self) -> str:
        recipes = list(map(_recipe_cells, self.tables["recipes"]))
        ordered = sorted(self.tables["timings"], key=lambda r: (r["model"], r["mode"] != "eager"))
        tables = recipes, self._counts(), self._exceptions(), list(map(_timing_cells, ordered))
        return "\n\n".join([self.hardware, *map(_table, filter(None, tables))]) + "\n"

    def _counts(self) -> list[Row]:
        counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for name, job in self.jobs.items():
            counts[", ".join(name.split("/")[::2])][job["outcome"]] += 1
        return [
            {"part": part, "held": f"{n['held']} of {n.total()}", "failed": n["failed"]}
            | {"skipped": n["skipped"], "unfinished": n["cut short"] + n["not run"]}
            for part, n in counts.items()
        ]

    def _exceptions(self) -> list[Row]:
        return [
            {"job": name, "outcome": job["outcome"], "why": job.get("error", "")}
            for name, job in self.jobs.items()
            if job["outcome"] not in ("held", "not run")
        ]

    def _save(self) -> None:
        data = {"hardware": self.hardware, **self.tables, "jobs": self.jobs}
        for kind, text in {"json": json.dumps(data, indent=1), "md": self.markdown()}.items():
            partial = self.folder / "results.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(partial.with_suffix(f".{kind}"))


def _recipe_cells(row: Row) -> Row:
    alike = row.get("ends_like_captured")
    return {
        "recipe": row["recipe"],
        "contender": row["contender"],
        "step": f"{row['ms']:,.1f} ms",
        "against torch.amp": f"{row['ratio']:.3f}",
        "target": _target_cell(row),
        "whole run": f"{row['seconds']:.1f} s",
        "from a graph": f"{row['graph_steps']:,} of {row['steps']:,} steps",
        "score": f"{row['score']:.5g}",
        "final weights": {True: "the captured run's", False: "differ", None: ""}[alike],
    }


def _timing_cells(row: Row) -> Row:
    def memory(key: str) -> str:
        return f"{row[key] / row['baseline_peak_bytes']:.2f} ({row[key] / 2**20:,.1f} MiB)"

    audit = row.get("audited_ms")
    return {
        "model": row["model"],
        "mode": row["mode"],
        "contender": row["contender"],
        "step": f"{row['ms']:,.2f} ms",
        "against torch.amp": f"{row['ratio']:.3f}",
        "target": _target_cell(row),
        "peak": memory("peak_bytes"),
        "audited step": f"{audit:,.0f} ms, {audit / row['ms']:.1f} steps" if audit else "",
        "peak with audits": memory("warm_up_peak_bytes") if audit else "",
        "in 16 bits": f"{row['half_fraction']:.1%}" if audit else "",
        "from a graph": f"{row['graph_steps']} of {row['steps']}" if "graph_steps" in row else "",
    }


def _target_cell(row: Row) -> str:
    target = row.get("target")
    return f"{target}: {'met' if row['ratio'] <= target else 'missed'}" if target else ""


_CELLS = {"recipes": _recipe_cells, "timings": _timing_cells}


def _line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def _table(rows: Sequence[Row]) -> str:
    return "\n".join(map(_line, [rows[0], ["---"] * len(rows[0]), *(r.values() for r in rows)]))
