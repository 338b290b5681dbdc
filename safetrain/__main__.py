"""``python -m safetrain``, and the ``safetrain`` command."""

import sys
from collections.abc import Sequence

from safetrain.training import command_line
from safetrain.training.trainer import Trainer


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    return command_line.run(Trainer, arguments, is_base=True)


if __name__ == "__main__":
    sys.exit(main())
