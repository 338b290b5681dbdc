"""The CSV of ``task=eval``, with a row for each picture."""

import csv
import re
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

import safetrain

# By the set's name and the picture's position.
Rows = dict[tuple[str, int], Mapping[str, Any]]


def write(rows: Rows, result: safetrain.ResultFile, rank: int, world_size: int) -> None:
    """Writes the rows of all ranks. Every rank must call this."""
    shares = [rows] * world_size
    if world_size > 1:
        dist.all_gather_object(shares, rows)
    merged = {place: row for share in shares for place, row in share.items()}
    if rank or not merged:  # A subclass may score in a way of its own.
        return
    table = [{"set": name, **merged[name, index]} for name, index in sorted(merged)]
    with (
        result.writing() as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows({key: _cell(value) for key, value in row.items()} for row in table)


def _cell(value: Any) -> Any:
    """A name that a spreadsheet would run as a formula gets the apostrophe that marks text."""
    if not isinstance(value, str):
        return value
    # Where lists are separated by semicolons or tabs, a spreadsheet starts a new cell at each.
    return re.sub(r"(^|[;\t\r\n])(?=[ \"]*[=+\-@])", r"\1'", value)
