"""The command line of ``python -m safetrain.run``."""

from __future__ import annotations

import dataclasses
import sys
import tempfile

from safetrain.errors import SafetrainError
from safetrain.run import comparison, options, process, results


def main() -> None:
    job, report = options.parse(sys.argv[1:])
    try:
        if job.updates is not None:
            sys.exit(comparison.compare(job, report))
        if report is None:
            process.run(job)
            return
        with tempfile.TemporaryDirectory(prefix="safetrain-") as folder:
            job = dataclasses.replace(job, folder=folder)
            try:
                process.run(job)
            finally:
                if (run := results.gather(job)) and not run["rank"]:
                    results.write(report, job, [run], verdict=None)
    except SafetrainError as error:
        sys.exit(f"safetrain: {error}")


if __name__ == "__main__":
    main()
