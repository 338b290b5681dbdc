"""A process that runs jobs: ``python -m gpu_check.worker DESCRIPTOR [MODULE TO IMPORT FIRST]``."""

import contextlib
import importlib
import pkgutil
import sys
import time
import traceback
import unittest
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

OURS = ("safetrain", "tests", "gpu_check", "torch")  # To miss a part of these is a failure.


class Link:
    """What a job may ask of the supervisor."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def report(self, table: str, row: dict[str, Any]) -> None:
        self.connection.send(("row", (table, row)))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Every other job is paused within the block."""
        self.connection.send(("alone", None))
        self.connection.recv()
        try:
            yield
        finally:
            self.connection.send(("shared", None))


def described(error: Exception) -> dict[str, str]:
    """The outcome of a job that raised ``error``."""
    if isinstance(error, unittest.SkipTest):
        return {"outcome": "skipped", "error": str(error)}
    if isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] not in OURS:
        return {"outcome": "skipped", "error": f"{error.name} is not installed"}
    first_line = str(error).strip().partition("\n")[0]
    text, trace = f"{type(error).__name__}: {first_line[:300]}", traceback.format_exception(error)
    return {"outcome": "failed", "error": text, "traceback": "".join(trace)}


def device_works() -> bool:
    """After a kernel has asserted, it never does again in this process."""
    import torch

    try:
        return bool(torch.ones(1, device="cuda").item())
    except RuntimeError:
        return False


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    for module in sys.argv[2:]:
        importlib.import_module(module)
    while True:
        name, function, arguments = connection.recv()
        print(f"---- {name}", flush=True)
        outcome: dict[str, Any] = {"outcome": "held"}
        started = time.monotonic()
        try:
            pkgutil.resolve_name(function)(Link(connection), *arguments)
        except Exception as error:
            outcome = described(error)
        outcome["seconds"] = round(time.monotonic() - started, 1)
        connection.send(("finished" if device_works() else "spent", outcome))


if __name__ == "__main__":
    main()
