"""``task=diagnose`` and ``task=export``, on the whole model or on one part of it."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from safetrain.inference import conversion, measurement
from safetrain.precision import plan
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import tensors_in
from safetrain.training import onnx_file, parts
from safetrain.training.data.loaders import to_device
from safetrain.training.data.training import TrainingData
from safetrain.training.session import Session

logger = logging.getLogger("safetrain")

_EXAMPLE_BATCHES = 8


def diagnose(session: Session, *, own_examples: bool) -> None:
    """``own_examples`` says whether the Trainer has an ``example_inputs`` of its own."""
    stem = "-".join(filter(None, ["diagnosis", session.config.model_part]))
    files = [session.result_file(f"{stem}.{suffix}") for suffix in ("json", "html")]
    diagnosis = measurement.diagnose(*_subject(session, own_examples))
    print(diagnosis)
    for file in files:
        with file.writing() as partial:
            diagnosis.save(partial)
    logger.info(f"saved {file.path}")


def export(session: Session, *, own_examples: bool) -> dict[str, Any]:
    config = session.config
    stem = "-".join(filter(None, ["model", config.model_part, "fp16"]))
    file = session.result_file(f"{stem}.safetensors")
    if config.export_onnx:
        onnx_file.require_packages()
        session.result_file(f"{stem}.onnx")  # Refused now, and not after minutes of tracing.
    part, examples = _subject(session, own_examples)
    kept = _within(part, session.trainer.model, config.precision.fp32_modules)
    half = conversion.to_half(part, examples, fp32_modules=kept)
    with file.writing() as partial:
        half.save(partial)
    result = {"file": file.path, "error": half.error, "fp32_modules": list(half.fp32_modules)}
    if config.export_onnx:
        result |= onnx_file.write(half, part, examples, f"{stem}.onnx", session.result_file)
    return result


def first_inputs(session: Session) -> list[Any]:
    """The first item of a few ``(input, target)`` batches, or the whole of any other batch."""
    if session.eval_sets:
        batches = (batch for data in session.eval_sets.values() for batch, _ in data.batches())
    else:
        batches = _training_batches(session)
    with contextlib.closing(batches):
        chosen = itertools.islice(batches, _EXAMPLE_BATCHES)
        return [batch[0] if isinstance(batch, list | tuple) else batch for batch in chosen]


def _subject(session: Session, own_examples: bool) -> tuple[nn.Module, list[Any]]:
    """The module that the task is about, and examples of its inputs."""
    trainer = session.trainer
    part = parts.find(trainer.model, session.config.model_part)
    if part is not trainer.model and not own_examples:
        with contextlib.closing(_training_batches(session)) as batches:
            return part, _placed(parts.inputs_from_steps(trainer, part, batches), trainer.device)
    examples = _placed(trainer.example_inputs(), trainer.device)
    if part is trainer.model:
        return part, examples
    return part, parts.inputs_from_examples(trainer.model, part, examples)


def _placed(examples: Iterable[Any], device: torch.device) -> list[Any]:
    """Each example on ``device``, as a batch would be.

    One that is partly there is left alone: the lengths of packed sequences must stay on the host.
    """
    return [
        each if any(t.device == device for t in tensors_in(each)) else to_device(each, device)
        for each in examples
    ]


def _training_batches(session: Session) -> Generator[Any, None, None]:
    trainer = session.trainer
    data = TrainingData(trainer.train_data, session.config, session.ranks, trainer.device)
    yield from data.batches()


def _within(part: nn.Module, model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """``fp32_modules`` entries of the whole model, as the part would name them."""
    if part is model:
        return list(patterns)
    whole, inner = ModelTree(model), ModelTree(part)
    places = set().union(*(plan.resolve(whole, pattern) for pattern in patterns))
    return [
        plan.pattern_for(inner, name)
        for name, module in inner.modules.items()
        if whole.names[id(module)] in places
    ]
