"""Writes an fp16 model as ONNX, and checks the file in onnxruntime against fp32."""

import importlib
import logging
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.errors import ConfigError
from safetrain.inference.copies import detached_copy
from safetrain.inference.examples import Examples, as_call, describe_failure
from safetrain.inference.half_model import HalfModel
from safetrain.runtime.tensors import tensors_in
from safetrain.training.task_files import ResultFile

FORMAT_VERSION = 1
_PACKAGES = ("onnxruntime", "onnx", "onnxscript")
# Twice to_half's tolerance: another runtime's kernels may add as much again by rounding.
_TOLERANCE = 0.02
_DRAWING = ("Random", "Bernoulli", "Multinomial")  # How the names of such operators begin.

logger = logging.getLogger("safetrain")


def require_packages() -> None:
    for name in _PACKAGES:
        try:
            importlib.import_module(name)
        except ImportError as error:
            remedy = f"install safetrain's onnx extra ({error})"
            raise ConfigError(f"export_onnx needs {name}; {remedy}") from None


def write(
    half: HalfModel,
    model: nn.Module,
    examples: list[Any],
    name: str,
    claim: Callable[[str], ResultFile],
) -> dict[str, Any]:
    """The file gets its name only if it agrees with ``model``. Returns what was measured."""
    path = claim(name).path
    logger.info("tracing the model for ONNX, which can take minutes")
    program = _traced(half.unguarded(), examples[0])
    program.model.metadata_props["safetrain.format_version"] = str(FORMAT_VERSION)
    draws = any(node.op_type.startswith(_DRAWING) for node in program.model.graph.all_nodes())
    try:
        # A folder, since weights of over 2 GB go in a second file, which the first names.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            program.save(Path(folder, path.name))
            measured = _check(Path(folder, path.name), model, examples, draws=draws)
            for file in sorted(Path(folder).iterdir(), reverse=True):
                with claim(file.name).writing() as partial:
                    file.replace(partial)
    except OSError as error:
        raise ConfigError(f"cannot write {path} ({error.strerror}); choose another path") from error
    return {"onnx_file": path, **measured}


def _traced(module: nn.Module, example: Any) -> Any:
    args, kwargs = detached_copy(as_call(example))
    # Every size is left open, unless the model's code fixes it.
    sizes = torch.export.ShapesCollection()
    for tensor in tensors_in((args, kwargs)):
        sizes[tensor] = dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO)
    shapes = sizes.dynamic_shapes(module, args, kwargs)
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)  # Or it lists the operators of packages that are absent.
    try:
        return torch.onnx.export(
            module, args, kwargs=kwargs, dynamic_shapes=shapes, dynamo=True, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise ConfigError(
            f"torch.onnx cannot export the model: {describe_failure(error.__cause__ or error)}; "
            "the safetensors file is written"
        ) from error
    finally:
        exporter.setLevel(level)


def _check(path: Path, model: nn.Module, examples: list[Any], *, draws: bool) -> dict[str, Any]:
    import onnxruntime

    def run(*args: Any, **kwargs: Any) -> list[Tensor]:
        arrays = (tensor.cpu().numpy() for tensor in tensors_in((args, kwargs)))
        return list(map(torch.as_tensor, session.run(None, dict(zip(shapes, arrays, strict=True)))))

    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its error classes share no base.
        raise ConfigError(
            f"onnxruntime cannot load the exported model: {error}; the safetensors file is written"
        ) from error
    shapes = {each.name: each.shape for each in session.get_inputs()}
    fitting = [example for example in examples if _fits(example, list(shapes.values()))]
    calls = Examples(fitting or examples, device)
    trial = calls.trial(run, calls.reference(model))
    if not trial.error < (math.inf if draws else _TOLERANCE):
        outcome = trial.failure or f"an error of {trial.error:.2g} against fp32"
        raise ConfigError(
            f"in onnxruntime the exported model gives {outcome}, so only the safetensors file is "
            "written; check whether its code branches on the size of an input"
        )
    if draws:
        logger.warning(
            "the model draws random numbers, so the ONNX file's outputs were checked only for "
            "their shapes and for being finite"
        )
    sizes = {name: [n if isinstance(n, int) else "any" for n in s] for name, s in shapes.items()}
    return {"onnx_error": None if draws else trial.error, "onnx_inputs": sizes}


def _fits(example: Any, shapes: list[list[int | str]]) -> bool:
    """Whether the example has the sizes that the file has fixed, as a last batch may not."""
    return all(
        size == fixed or not isinstance(fixed, int)
        for tensor, shape in zip(tensors_in(as_call(example)), shapes, strict=False)
        for size, fixed in zip(tensor.shape, shape, strict=False)
    )
