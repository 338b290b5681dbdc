"""Runs a training script, unedited, with each of its models wrapped."""

from __future__ import annotations

import argparse
import builtins
import collections
import dataclasses
import json
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from safetrain.errors import ConfigError
from safetrain.precision.policy import LossScalePolicy, Policy
from safetrain.wrapping.everywhere import Everywhere
from safetrain.wrapping.models import settings_of

_SCALE = "loss_scale."
_KEYS = [
    *(each.name for each in dataclasses.fields(Policy) if each.name != "loss_scale"),
    *(_SCALE + each.name for each in dataclasses.fields(LossScalePolicy)),
]


def main() -> None:
    parser = _parser()
    options = vars(parser.parse_args())
    is_module, command = options.pop("is_module"), options.pop("command")
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("name a script, or a module after -m")
    if not (is_module or Path(command[0]).is_file()):
        parser.error(f"there is no file {command[0]}; for a module, put -m before its name")
    try:
        everywhere = Everywhere(settings_of(None, _fields(options)))
    except ConfigError as error:
        parser.error(str(error))
    everywhere.install()
    sys.argv = command
    try:
        _run_module(command[0]) if is_module else _run_script(command[0])
    except Exception as error:
        # As Python would show it, without the frames of this file and of runpy.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)
    finally:
        _report(everywhere)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m safetrain.run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        description=__doc__,
        epilog="The options are the fields of safetrain.Policy, such as --dtype bf16, "
        "--fp32-modules head,LayerNorm or --loss-scale.init 1024. Without --dtype, the script's "
        "own autocast block chooses it, and otherwise it is fp16.",
        allow_abbrev=False,
    )
    for key in _KEYS:
        spellings = dict.fromkeys([f"--{key.replace('_', '-')}", f"--{key}"])
        parser.add_argument(*spellings, dest=key, default=argparse.SUPPRESS, metavar="VALUE")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _fields(options: dict[str, str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, text in options.items():
        if key == "fp32_modules":
            fields[key] = [each.strip(" \"'") for each in text.strip("[]").split(",") if each]
        elif key.startswith(_SCALE):
            fields.setdefault("loss_scale", {})[key.removeprefix(_SCALE)] = _value(text)
        else:
            fields[key] = _value(text)
    return fields


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _run_module(name: str) -> None:
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(name: str) -> None:
    """Not by runpy, which would change ``sys.argv[0]``, and take ``__main__`` back at the end."""
    path = Path(name).absolute()
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=str(path), __builtins__=builtins)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _report(everywhere: Everywhere) -> None:
    models = collections.Counter(
        f"{name}: promoted to fp32: {','.join(promoted) or 'nothing'}; "
        f"replayed {counters.replayed}, dropped {counters.dropped}"
        for name, promoted, counters in everywhere.adopted
    )
    lines = [line + f" ({count} such models)" * (count > 1) for line, count in models.items()]
    lines = lines or [
        "this process called no model, so nothing was wrapped; start other ranks with torchrun"
    ]
    lines += [
        f"--fp32-modules has {each!r}, which matched no module" for each in everywhere.unmatched
    ]
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    sys.stdout.flush()
    sys.stderr.write("".join(f"safetrain{rank}: {line}\n" for line in lines))


if __name__ == "__main__":
    main()
