"""Reads the command line, and refuses a mistake before the script starts."""

from __future__ import annotations

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from safetrain.errors import ConfigError
from safetrain.precision.policy import Policy, chosen_policy
from safetrain.run.job import Job
from safetrain.run.script_model import WORTH_16_BITS

_SCALE = "loss_scale."
# For each field of the policy, the name of its value and what it does.
POLICY_OPTIONS = {
    "dtype": (
        "fp16|bf16|fp32",
        "compute every model in this dtype. Without it, the script's own autocast blocks choose; "
        f"if it has none, models with {WORTH_16_BITS:.0e} multiply-adds in a call train in fp16",
    ),
    "fp32_modules": (
        "NAME,...",
        "keep these modules in fp32: names, globs or class names. It may be repeated",
    ),
    "weights": ("fp32|compact", "compact stores trainable weights in 16 bits, to save memory"),
    "fp32_distributions": ("true|false", "compute torch.distributions in fp32"),
    "adam_eps": ("NUMBER", "raise the eps of Adam and its kin to at least this"),
    "on_overflow": (
        "repair|skip|raise",
        "when a module overflows: move it to fp32, drop the batch, or stop with an error",
    ),
    "audit_every": ("STEPS", "compare with fp32 this often, and on steps 1, 2, 4, ...; 0 is never"),
    "max_bad_steps": ("STEPS", "stop with an error once this many batches in a row are dropped"),
    "loss_scale.dynamic": ("true|false", "let the loss scale of fp16 follow the gradients"),
    "loss_scale.init": ("NUMBER", "the first loss scale"),
    "loss_scale.min": ("NUMBER", "the lowest loss scale"),
    "loss_scale.max": ("NUMBER", "the highest loss scale"),
    "loss_scale.growth_interval": ("STEPS", "double the scale after this many good steps"),
    "loss_scale.hysteresis": ("STEPS", "lower the scale after this many overflows in a row"),
}


def parse(arguments: list[str]) -> tuple[Job, Path | None]:
    """The job, and the file for its report."""
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    is_module, command, updates, report = map(
        options.pop, ("is_module", "command", "compare", "report")
    )
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("name a script, or a module after -m")
    if not (is_module or Path(command[0]).is_file()):
        parser.error(f"there is no file {command[0]}; for a module, put -m before its name")
    fields = _fields(options)
    try:
        policy = chosen_policy(None, fields)
    except ConfigError as error:
        parser.error(re.sub(r"^[\w.]+", lambda key: _option(key[0]), str(error)))
    if fault := _fault_of_comparison(updates, policy) or _fault_of_report(report):
        parser.error(fault)
    return Job(command, is_module, fields, updates=updates), report and report.absolute()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m safetrain.run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a training script, unedited, in guarded mixed precision. "
        "Options go before the script's name.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add(
        "--compare",
        type=int,
        metavar="N",
        help="run the script for N updates in fp32, under torch.amp and under safetrain, and "
        "print one table",
    )
    add(
        "--report",
        type=Path,
        metavar="FILE",
        help="also write what the run or the comparison found, as .html or .json",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    group, defaults = parser.add_argument_group("the fields of safetrain.Policy"), Policy()
    for key, (value, text) in POLICY_OPTIONS.items():
        default = getattr(defaults.loss_scale if _SCALE in key else defaults, key.split(".")[-1])
        if key not in ("dtype", "fp32_modules"):
            text += f" (default: {f'{default:g}' if type(default) is float else default})".lower()
        action = "append" if key == "fp32_modules" else "store"
        common: dict[str, Any] = {"dest": key, "default": argparse.SUPPRESS, "action": action}
        group.add_argument(_option(key), metavar=value, help=text, **common)
        if "_" in key:
            group.add_argument(f"--{key}", help=argparse.SUPPRESS, **common)
    return parser


def _option(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _fields(options: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, given in options.items():
        if key == "fp32_modules":
            names = (each for text in given for each in text.strip("[]").split(","))
            fields[key] = [each.strip(" \"'") for each in names if each]
        elif key.startswith(_SCALE):
            fields.setdefault("loss_scale", {})[key.removeprefix(_SCALE)] = _value(given)
        else:
            fields[key] = _value(given)
    return fields


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _fault_of_comparison(updates: int | None, policy: Policy) -> str | None:
    if updates is None:
        return None
    if updates < 2:
        return f"--compare is {updates}; it must be a number of updates, at least 2"
    if policy.dtype == "fp32":
        return "--compare needs 16 bits to set against fp32; leave out --dtype fp32"
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return (
            "--compare starts the script several times, so it must come before torchrun: "
            "python -m safetrain.run --compare N -m torch.distributed.run ARGS"
        )
    return None


def _fault_of_report(path: Path | None) -> str | None:
    if path is None:
        return None
    if path.suffix.lower() not in (".html", ".json") or path.is_dir():
        return f"--report is {path}; it must be a file that ends in .html or .json"
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        return f"--report is {path}, but {path.parent} is not a folder that can be written"
    return None
