"""The ways in which a script can be run: under safetrain, in fp32, nudged, or under torch.amp."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safetrain.compat import autograd, compiler, modes
from safetrain.guard import gradients
from safetrain.precision.policy import DTYPES, LossScalePolicy
from safetrain.run import autocast_blocks, closing, rounded_tables
from safetrain.run.job import AMP, CONTROL, FP32, SAFETRAIN, SETTLED, Job
from safetrain.run.model_finder import ModelFinder
from safetrain.run.module_calls import Runner, intercept_calls, is_loading_data, out_of_reach
from safetrain.run.multiply_adds import MultiplyAdds
from safetrain.run.progress import Progress
from safetrain.run.rounded_angles import RoundedAngles
from safetrain.run.scaler import replace_scalers
from safetrain.run.script_model import ScriptModel
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, map_tensors, widen
from safetrain.scaling.gradient_scales import any_set, multiply_gradients
from safetrain.scaling.loss_scale import LossScale
from safetrain.wrapping import autocasts
from safetrain.wrapping.models import is_out_of_reach, settings_of


def create(job: Job) -> Contender:
    if job.contender in (AMP, SETTLED):
        return OwnAmp(job) if job.has_blocks else AddedAmp(job)
    return {SAFETRAIN: Guarded, FP32: Fp32, CONTROL: Nudged}[job.contender](job)


class Contender:
    def calls(self) -> int:
        """How often this process has called a model."""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """The share of training's arithmetic in 16 bits, the batches dropped, and the models."""
        raise NotImplementedError

    def models(self) -> list[dict[str, Any]]:
        return []

    def remarks(self) -> list[str]:
        return []

    def updated(self, count: int, progress: Progress) -> None:
        """The script has made this many updates."""


class Guarded(Contender):
    def __init__(self, job: Job) -> None:
        is_forced = "dtype" in job.fields or job.fields.get("weights") == "compact"
        self._models = ModelFinder(settings_of(None, job.fields), is_forced=is_forced)
        self._models.install()
        self._angles = RoundedAngles()

    def calls(self) -> int:
        return sum(each.guarded_calls + each.plain_calls.total() for each in self._models.found)

    def models(self) -> list[dict[str, Any]]:
        return list(map(closing.describe, self._found()))

    def _found(self) -> list[ScriptModel]:
        """Of one that has only opened blocks, the modules that it calls have the lines."""
        found = (each for each in self._models.found if not each.is_superseded)
        return [each for each in found if each.guarded_calls or not each.has_own_blocks]

    def remarks(self) -> list[str]:
        unmatched = sorted(self._models.unmatched) if self._models.found else []
        found = [f"--fp32-modules has {each!r}, which matched no module" for each in unmatched]
        found += [
            f"{name} was not guarded, since it is called inside a function that is compiled with "
            "fullgraph=True; drop that argument, or compile the model and not the code around it"
            for name in out_of_reach[:1]
        ]
        return [*found, *self._angles.faults.values()]

    def summary(self) -> dict[str, Any]:
        models, half, total = self.models(), 0.0, 0
        for model, facts in zip(self._found(), models, strict=True):
            size = model.training_size * model.has_trained
            total += size * model.calls_with_gradients
            half += size * model.guarded_calls_with_gradients * (facts["half_fraction"] or 0)
        dropped = max((each["dropped"] for each in models), default=0)
        return {
            "half_fraction": half / total if total else None,
            "dropped": dropped,
            "models": models,
            "remarks": self.remarks(),
        }


class Plain(Contender):
    """Runs each outermost call of a model in its own way, and counts the first update's."""

    converts = True  # Whether the script's autocast blocks do.

    def __init__(self, job: Job) -> None:
        self._dtype = DTYPES[job.amp_dtype]
        self._counts, self._calls = True, 0
        self._counted_calls: list[MultiplyAdds] = []
        self._roots: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._weights_dtype: str | None = None  # If the script has cast a model to 16 bits.
        autocast_blocks.take_over(converts=self.converts)
        intercept_calls(self._runner_for)

    def _runner_for(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Runner | None:
        if next(module.parameters(), None) is None or is_out_of_reach() or is_loading_data():
            return None
        self._roots[module] = None  # A dict keeps its order.
        if (dtype := next(module.parameters()).dtype) in HALF:
            self._weights_dtype = str(dtype)
        self._calls += 1
        return functools.partial(self._outermost, module)

    def _outermost(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        # A checkpoint must run twice in one way, so counting ends with the update and not sooner.
        if self._counts and torch.is_grad_enabled() and not self._is_counting():
            function = functools.partial(self._counted, function)
        with autocast_blocks.plainly():
            return self.call(module, function, args, kwargs)

    def _is_counting(self) -> bool:
        return any(isinstance(each, MultiplyAdds) for each in modes.stack())

    def _counted(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._counted_calls.append(count := MultiplyAdds())
        return count.run(function, args, kwargs)

    def call(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        return function(*args, **kwargs)

    def parameters(self) -> list[Tensor]:
        """The trainable ones of every model, in an order that each run shares."""
        found = (each for root in list(self._roots) for each in root.parameters())
        return list(dict.fromkeys(each for each in found if each.requires_grad))

    def calls(self) -> int:
        return self._calls

    def updated(self, count: int, progress: Progress) -> None:
        self._counts = False

    def summary(self) -> dict[str, Any]:
        trained = [each for each in self._counted_calls if each.is_differentiated]  # No probe is.
        half, total = sum(x.half for x in trained), sum(x.total for x in trained)
        share = half / total if total else None
        return {"half_fraction": share, "dropped": 0, "models": [], "cast_to": self._weights_dtype}


class Fp32(Plain):
    """The script's autocast blocks and GradScaler do nothing, and a 16-bit model is widened."""

    converts = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._widened: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        rounded_tables.watch()
        replace_scalers()

    def call(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if module not in self._widened:
            self._widened.add(module)
            rounded_tables.restore_tables(module)
            for each in (*module.parameters(), *module.buffers()):
                if each.dtype in HALF:
                    each.data = each.data.float()
        return function(*map_tensors(widen, args), **map_tensors(widen, kwargs))


class Nudged(Fp32):
    """After the first update, each weight moves by about as much as rounding it would."""

    def updated(self, count: int, progress: Progress) -> None:
        super().updated(count, progress)
        generator, size = torch.Generator().manual_seed(0), torch.finfo(self._dtype).eps
        for each in self.parameters() if count == 1 else ():
            if not nn.parameter.is_lazy(each):
                values = autograd.local_shard(each.data)
                noise = torch.rand(values.shape, generator=generator, device="cpu") - 0.5
                values.add_(values * noise.to(values.device) * size)


class OwnAmp(Plain):
    """A script that was written for torch.amp runs as it is."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        create = torch.amp.GradScaler.__init__

        @functools.wraps(create)
        def created(
            scaler: Any,
            device: str = "cuda",
            init_scale: float = 2.0**16,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            create(scaler, device, _first_scale(job, init_scale), *args, **kwargs)

        setattr(torch.amp.GradScaler, "__init__", created)  # noqa: B010


class AddedAmp(Plain):
    """Autocast around each model, fp32 outputs, and in fp16 GradScaler's rule around backward."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._scale = LossScale(LossScalePolicy(init=_first_scale(job, 2.0**16)))
        self._overflowed = False
        self._spoilt: set[int] = set()  # The ids of the weights whose next step is skipped.
        if self._dtype is torch.float16:
            autograd.around_backward(self._backward)
            register_optimizer_step_pre_hook(self._before_step)

    def call(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if autocasts.is_kept_in_fp32():
            return function(*args, **kwargs)
        device = next(module.parameters()).device.type
        with torch.autocast(device, self._dtype), autocast_blocks.plainly():
            return map_tensors(widen, function(*args, **kwargs))

    @compiler.never_compile_alone
    def _backward(self, run: Function, roots: Sequence[Any], seeds: Sequence[Any]) -> Any:
        if autograd.running_backward() is not None:
            return run(seeds)
        # A reentrant checkpoint hides its weights from the graph.
        leaves = list(dict.fromkeys([*gradients.survey(roots).leaves, *self.parameters()]))
        with self._scaled(leaves):
            return run(tuple(None if x is None else x * self._scale.value for x in seeds))

    @contextlib.contextmanager
    def _scaled(self, leaves: list[Tensor]) -> Iterator[None]:
        """The script sees true gradients, as if it called ``unscale_`` after each backward pass."""
        multiply_gradients([x for x in leaves if x.grad is not None], self._scale.value)
        yield
        found = [each for each in leaves if each.grad is not None]
        if any_set(multiply_gradients(found, 1 / self._scale.value)):
            self._overflowed = True
            self._spoilt.update(map(id, found))
            for each in found:  # A script without an optimizer then updates nothing either.
                each.grad = torch.zeros_like(each)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        own = [each for group in optimizer.param_groups for each in group["params"]]
        if not self._spoilt.isdisjoint(map(id, own)):
            self._spoilt.difference_update(map(id, own))
            for each in own:
                each.grad = None  # An optimizer passes over these.

    def updated(self, count: int, progress: Progress) -> None:
        super().updated(count, progress)
        progress.skipped += self._overflowed
        self._scale.overflowed() if self._overflowed else self._scale.succeeded()
        self._overflowed = False


def _first_scale(job: Job, usual: float) -> float:
    return max(usual * 0.5**job.amp_backoffs, LossScalePolicy().min)
