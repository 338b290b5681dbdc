"""The ways to take a training step that the benchmarks compare."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from networks import Workload
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer

import safetrain

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]


def adam(parameters: list[nn.Parameter]) -> Optimizer:
    """Fused on CUDA, which lets torch.amp step with no wait for the device."""
    return torch.optim.Adam(parameters, lr=1e-5, fused=parameters[0].is_cuda or None)


class Plain:
    """Plain fp32 PyTorch."""

    whole_graph = True

    def __init__(
        self, workload: Workload, compiled: bool, optimizer: OptimizerFactory = adam
    ) -> None:
        self.model, self.batch = workload.model, workload.batch
        self.device, self.compiled = self.batch[0].device, compiled
        self.forward: Callable[..., Tensor] = self.model
        if compiled:
            self.forward = torch.compile(self.model, fullgraph=self.whole_graph, dynamic=False)
        self.optimizer = optimizer(list(self.model.parameters()))
        self.steps = 0

    def step(self, micro_batches: int = 1) -> None:
        # torch.compile turns validation off for the whole process, and so for eager rivals too.
        Distribution.set_default_validate_args(not self.compiled)
        for _ in range(micro_batches):
            self.backward()
        self.update()
        self.optimizer.zero_grad()
        self.steps += 1

    def backward(self) -> None:
        self.forward(*self.batch).backward()

    def update(self) -> None:
        self.optimizer.step()

    def loss(self) -> Tensor:
        """A forward pass alone."""
        return self.forward(*self.batch)

    def summary(self) -> dict[str, Any]:
        return {}

    def resident(self) -> Iterator[Tensor]:
        """The tensors that stay in memory between steps."""
        yield from self.model.state_dict().values()
        for state in self.optimizer.state.values():
            yield from state.values()


class TorchAmp(Plain):
    """torch.autocast, with a GradScaler for fp16."""

    def __init__(
        self, workload: Workload, compiled: bool, dtype: torch.dtype, **options: Any
    ) -> None:
        super().__init__(workload, compiled, **options)
        self.dtype = dtype
        # From torch's default scale the first steps would be skipped, and so look cheap.
        self.scaler = torch.amp.GradScaler(self.device.type, 256.0, enabled=dtype is torch.float16)

    def backward(self) -> None:
        self.scaler.scale(self.loss()).backward()

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def loss(self) -> Tensor:
        with torch.autocast(self.device.type, self.dtype):
            return super().loss()


class Safetrain(Plain):
    """MixedPrecision."""

    def __init__(
        self,
        workload: Workload,
        compiled: bool,
        audit_every: int,
        dtype: str = "fp16",
        **options: Any,
    ) -> None:
        super().__init__(workload, compiled, **options)
        self.precision = safetrain.MixedPrecision(
            self.model, self.optimizer, dtype=dtype, audit_every=audit_every
        )

    def backward(self) -> None:
        forward, batch = self.forward, self.batch  # All that the function reaches is snapshotted.
        self.precision.backward(lambda: forward(*batch))

    def update(self) -> None:
        if not self.precision.step():
            raise RuntimeError("safetrain dropped a batch, so this step's cost is not a usual one")

    def loss(self) -> Tensor:
        with self.precision.autocast():
            return super().loss()

    def summary(self) -> dict[str, Any]:
        return self.precision.summary()


class Captured(Safetrain):
    """MixedPrecision.capture."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.captured = self.precision.capture(self.forward)

    def backward(self) -> None:
        self.captured(*self.batch)

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"graph_steps": self.precision.captured_batches}


class Wrapped(Plain):
    """safetrain.wrap, with the fp32 loop."""

    whole_graph = False  # The guard at the call's edge runs between graphs.

    def __init__(
        self,
        workload: Workload,
        compiled: bool,
        audit_every: int,
        dtype: str = "fp16",
        weights: str = "fp32",
        **options: Any,
    ) -> None:
        model = safetrain.wrap(
            workload.model, dtype=dtype, audit_every=audit_every, weights=weights
        )
        self.guard = safetrain.guard_of(model)
        super().__init__(workload, compiled, **options)

    def summary(self) -> dict[str, Any]:
        return self.guard.summary()


class Compact(Wrapped):
    """safetrain.wrap with compact weights, which suit bf16 whatever its rivals compute in."""

    def __init__(
        self, workload: Workload, compiled: bool, audit_every: int, dtype: str = "", **options: Any
    ) -> None:
        super().__init__(workload, compiled, audit_every, "bf16", weights="compact", **options)


class Unguarded(Safetrain):
    """The same arithmetic with no snapshot, verdict or unscaling, to show what the guard costs."""

    def backward(self) -> None:
        loss = self.loss()
        with warnings.catch_warnings(action="ignore"):  # Of a plain backward().
            (256 * loss).backward()

    def update(self) -> None:
        self.optimizer.step()


CONTENDERS: dict[str, Callable[..., Plain]] = {
    "fp32": Plain,
    "safetrain": functools.partial(Safetrain, audit_every=0),
    "safetrain-bf16": functools.partial(Safetrain, audit_every=0, dtype="bf16"),
    "wrap": functools.partial(Wrapped, audit_every=0),
    "unguarded": functools.partial(Unguarded, audit_every=0),
    "audited": functools.partial(Safetrain, audit_every=1),
    "amp-fp16": functools.partial(TorchAmp, dtype=torch.float16),
    "amp-bf16": functools.partial(TorchAmp, dtype=torch.bfloat16),
}
