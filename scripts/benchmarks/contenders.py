"""The ways to take a training step that the benchmarks compare. All use torch's Adam."""

import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution
from workloads import Workload

import safetrain


class Plain:
    """Plain fp32 PyTorch."""

    def __init__(self, workload: Workload, compiled: bool) -> None:
        self.model, self.batch = workload.model, workload.batch
        self.device, self.compiled = self.batch[0].device, compiled
        self.forward: Callable[..., Tensor] = (
            torch.compile(self.model, fullgraph=True, dynamic=False) if compiled else self.model
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-4)

    def step(self) -> None:
        # torch.compile turns validation off for the whole process, and so for eager rivals too.
        Distribution.set_default_validate_args(not self.compiled)
        self.update()
        self.optimizer.zero_grad()

    def update(self) -> None:
        self.forward(*self.batch).backward()
        self.optimizer.step()

    def resident(self) -> Iterator[Tensor]:
        """The tensors that stay in memory between steps."""
        yield from self.model.state_dict().values()
        for state in self.optimizer.state.values():
            yield from state.values()


class TorchAmp(Plain):
    """torch.autocast, with a GradScaler for fp16."""

    def __init__(self, workload: Workload, compiled: bool, dtype: torch.dtype) -> None:
        super().__init__(workload, compiled)
        self.dtype = dtype
        # From torch's default scale the first steps would be skipped, and so look cheap.
        self.scaler = torch.amp.GradScaler(self.device.type, 256.0, enabled=dtype is torch.float16)

    def update(self) -> None:
        self.scaler.scale(self.loss()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def loss(self) -> Tensor:
        with torch.autocast(self.device.type, self.dtype):
            return self.forward(*self.batch)


class Safetrain(Plain):
    """MixedPrecision in fp16."""

    def __init__(self, workload: Workload, compiled: bool, audit_every: int) -> None:
        super().__init__(workload, compiled)
        self.precision = safetrain.MixedPrecision(
            self.model, self.optimizer, audit_every=audit_every, loss_scale={"init": 256.0}
        )

    def update(self) -> None:
        self.precision.backward(lambda: self.forward(*self.batch))
        if not self.precision.step():
            raise RuntimeError("safetrain dropped a batch, so this step's cost is not a usual one")

    def resident(self) -> Iterator[Tensor]:
        yield from super().resident()
        yield from self.precision.half_weights().values()


class Unguarded(Safetrain):
    """The same arithmetic with no snapshot, verdict or unscaling, to show what the guard costs."""

    def update(self) -> None:
        with self.precision.autocast():
            loss = self.forward(*self.batch)
        with warnings.catch_warnings(action="ignore"):  # Of a plain backward().
            (self.precision.loss_scale * loss).backward()
        self.optimizer.step()


CONTENDERS: dict[str, Callable[[Workload, bool], Plain]] = {
    "fp32": Plain,
    "safetrain": lambda workload, compiled: Safetrain(workload, compiled, audit_every=0),
    "unguarded": lambda workload, compiled: Unguarded(workload, compiled, audit_every=0),
    "audited": lambda workload, compiled: Safetrain(workload, compiled, audit_every=1),
    "amp-fp16": lambda workload, compiled: TorchAmp(workload, compiled, torch.float16),
    "amp-bf16": lambda workload, compiled: TorchAmp(workload, compiled, torch.bfloat16),
}
