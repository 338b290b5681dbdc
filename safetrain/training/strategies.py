"""How the ranks share one model: not at all, as replicas (DDP), or as shards (FSDP2)."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from safetrain.capture.steps import Capturable, Graphs
from safetrain.compact import sharding
from safetrain.compact.parameters import widen
from safetrain.errors import ConfigError
from safetrain.mixed_precision import MixedPrecision
from safetrain.precision.policy import DTYPES, Policy
from safetrain.runtime import collectives
from safetrain.runtime.ranks import Ranks
from safetrain.runtime.tensors import HALF
from safetrain.runtime.wording import CONFIG, Wording
from safetrain.training.checkpoints import shards
from safetrain.training.optimizers import parameters_of

Result = TypeVar("Result")


class _Closure(nn.Module):
    """The module that DDP or FSDP wraps. Both act only on ``forward``, while a loss may call any
    method or submodule of the model, so this forward runs the whole loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Result]) -> Result:
        return function()


class Strategy:
    """One process, and the interface that the others fill in."""

    engine: nn.Module | None = None
    mesh: DeviceMesh | None = None

    def __init__(self, model: nn.Module, device: torch.device, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        model.to(device)

    def reducing(self, now: bool) -> contextlib.AbstractContextManager[Any]:
        """The context of a backward pass; ``now`` says that it is the last before an update."""
        return contextlib.nullcontext()

    def average(self, parameters: Sequence[torch.Tensor], *, reduced: bool) -> None:
        """Average the gradients across ranks, but for those that the engine has ``reduced``."""

    def clip(self, parameters: Sequence[torch.Tensor], max_norm: float) -> None:
        """Clip the gradients' joint norm."""
        nn.utils.clip_grad_norm_(parameters, max_norm)

    def share_buffers(self) -> None:
        """Give every rank the main rank's buffers."""

    def with_parameters(self, function: Callable[[], Result]) -> Result:
        """Call ``function``, which may run the model but needs no gradient."""
        return function()

    def making_batch(self, function: Callable[[], Result]) -> Result:
        """``with_parameters`` for a rank's own data, which may have ended on another rank."""
        return self.with_parameters(function)


class Replicated(Strategy):
    """A copy of the model on each rank, with gradients averaged after the backward pass.

    DDP is left out here: it would reduce the whole model for each of a step's several losses,
    and a CUDA graph has no gap in which it could start.
    """

    def __init__(self, model: nn.Module, device: torch.device, ranks: Ranks) -> None:
        super().__init__(model, device, ranks)
        self._engine_parameters: set[torch.Tensor] = set()
        collectives.broadcast([*model.parameters(), *model.buffers()])

    def average(self, parameters: Sequence[torch.Tensor], *, reduced: bool) -> None:
        left = [p for p in parameters if not (reduced and p in self._engine_parameters)]
        unsharded = [p for p in left if p.requires_grad and not isinstance(p, DTensor)]
        collectives.average_gradients(unsharded, self.ranks)

    def share_buffers(self) -> None:
        collectives.broadcast(list(self.model.buffers()))


class Overlapped(Replicated):
    """DDP, which averages gradients while the backward pass is still running."""

    engine: DistributedDataParallel

    def __init__(self, model: nn.Module, device: torch.device, ranks: Ranks) -> None:
        super().__init__(model, device, ranks)
        # Buffers are shared after the step instead, so that a checkpoint has what all ranks have.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False
        }
        self.engine = DistributedDataParallel(
            _Closure(model), find_unused_parameters=True, init_sync=False, **options
        )
        self._engine_parameters = {p for p in model.parameters() if p.requires_grad}

    def reducing(self, now: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if now else self.engine.no_sync()


class Sharded(Replicated):
    """FSDP2: each rank holds a slice of every parameter, its gradient and its optimizer state."""

    engine: nn.Module

    def __init__(
        self, model: nn.Module, device: torch.device, ranks: Ranks, dtype: torch.dtype
    ) -> None:
        # The model may not fit on the device whole, so fully_shard moves it there block by block.
        self.model, self.ranks, self._engine_parameters = model, ranks, set()
        self.mesh = init_device_mesh(device.type, (ranks.size,))
        scalars = {parameter for parameter in model.parameters() if parameter.dim() == 0}
        for scalar in scalars:
            scalar.data = scalar.data.to(device)
        self.engine = _Closure(model)
        self._units: list[Any] = _blocks(model)
        self._all_units = [*self._units, self.engine]
        widen([each for each in model.parameters() if each.requires_grad and each.dtype in HALF])
        policy = MixedPrecisionPolicy(dtype if dtype in HALF else None, torch.float32)
        for unit in self._all_units:
            fully_shard(unit, mesh=self.mesh, ignored_params=scalars, mp_policy=policy)
        sharding.take_over_casts(self._all_units)
        sharding.round_only(self._all_units, _is_read_in_16_bits)
        self.with_parameters(lambda: None)  # The first module to run becomes FSDP's root.

    def clip(self, parameters: Sequence[torch.Tensor], max_norm: float) -> None:
        # torch's own cannot mix sharded gradients with whole ones.
        gradients = [p.grad for p in parameters if p.grad is not None]
        kinds = ([g for g in gradients if isinstance(g, DTensor) is kind] for kind in (True, False))
        norms = [shards.whole(nn.utils.get_total_norm(kind)) for kind in kinds if kind]
        if norms:
            factor = (max_norm / (torch.stack(norms).norm() + 1e-6)).clamp(max=1.0)
            for gradient in gradients:
                shards.local(gradient).mul_(factor)

    def with_parameters(self, function: Callable[[], Result]) -> Result:
        results = []
        try:
            with torch.no_grad(), sharding.all_whole(self._all_units):
                self.engine(lambda: results.append(function()))
        finally:
            for module in self.engine.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        return results[0]

    def making_batch(self, function: Callable[[], Result]) -> Result:
        def and_serve() -> Result:
            result = function()
            # Ranks that are still running the model need this one's shards.
            while (index := self._next_unit(None)) is not None:
                self._units[index].unshard()
                self._units[index].reshard()
            return result

        def announce(index: int, *_: Any) -> None:
            self._next_unit(index)

        with contextlib.ExitStack() as hooks:
            for index, unit in enumerate(self._units):
                hook = functools.partial(announce, index)
                hooks.enter_context(unit.register_forward_pre_hook(hook, prepend=True))
            return self.with_parameters(and_serve)

    def _next_unit(self, wanted: int | None) -> int | None:
        """The unit that the ranks gather next. None from a rank that is done, and once all are."""
        bounds = (-1, -len(self._units)) if wanted is None else (wanted, -wanted)
        highest, negated_lowest = self.ranks.largest(*bounds)
        if highest > -negated_lowest:
            raise ConfigError(
                "train_data() ran different parts of the model on different ranks, which FSDP "
                "cannot do; make them alike, or use trainer.strategy=ddp"
            )
        return None if highest < 0 else highest


def choose(
    name: str, ranks: Ranks, dtype: str, *, overlaps: bool
) -> Callable[[nn.Module, torch.device, Ranks], Strategy]:
    """The strategy for ``trainer.strategy``, for a model that computes in ``dtype``."""
    if ranks.size == 1:
        return Strategy
    if name == "fsdp":
        return functools.partial(Sharded, dtype=DTYPES[dtype])
    return Overlapped if overlaps else Replicated


class SharedPrecision(MixedPrecision):
    """A MixedPrecision whose ``backward`` leaves the gradient averaged over the ranks."""

    def __init__(self, strategy: Strategy, optimizers: Any, policy: Policy) -> None:
        group = dist.group.WORLD if strategy.ranks.size > 1 else None
        self._strategy = strategy
        super().__init__(strategy.model, optimizers, policy, process_group=group)
        self.backward_calls = 0
        self.dropped_calls = 0
        self._graphs: dict[object, Graphs] = {}

    def _wording(self, modules: Any) -> Wording:
        return CONFIG

    def _wrappers(self) -> list[nn.Module]:
        return [] if self._strategy.engine is None else [self._strategy.engine]

    def backward(self, fn_or_loss: Any, **options: Any) -> Any:
        result = self.accumulate(fn_or_loss, last=True, **options)
        self._strategy.average(parameters_of(self._optimizers), reduced=True)
        return result

    @property
    def audits(self) -> int:
        """How many batches this process has compared with fp32."""
        return self._guard.audits

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Plain fp32 for a block inside ``autocast()``."""
        return self._engine.suspended()

    def share_promotions(self) -> None:
        """Give every rank what any promoted while it evaluated alone, as a checkpoint needs."""
        self._blocks.share_promotions()

    def capturable(self, function: Callable[[], Any], loss: object) -> Capturable:
        """``function``, with the graphs that all closures of that ``loss`` share."""
        if loss not in self._graphs:
            self._graphs[loss] = Graphs(self._guard, self._parallel)
        return Capturable(function, self._graphs[loss])

    def forget_graphs(self) -> None:
        self._graphs.clear()

    def accumulate(self, fn_or_loss: Any, *, last: bool, **options: Any) -> Any:
        """``backward``, leaving it to the caller to finish the average."""
        engine, loss = self._strategy.engine, fn_or_loss
        routed = (lambda: engine(loss)) if engine is not None and callable(loss) else loss
        with self._strategy.reducing(last):
            result = super().backward(routed, **options)
        self.backward_calls += 1
        self.dropped_calls += self.dropped
        return result


def _is_read_in_16_bits(module: nn.Module, name: str) -> bool:
    """So a 16-bit gather changes nothing. Norms, embeddings and tables are read in fp32."""
    layers = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.MultiheadAttention
    return name in ("weight", "in_proj_weight") and isinstance(module, layers)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The units that FSDP gathers one at a time, inner ones first: the repeated composite layers
    of the model's lists, unless they share a parameter with the rest."""
    uses = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    blocks = []
    for parent in model.modules():
        if isinstance(parent, nn.ModuleList | nn.Sequential):
            kinds = collections.Counter(type(child) for child in parent)
            blocks += [
                child for child in parent if kinds[type(child)] > 1 and _is_block(child, uses)
            ]
    return blocks[::-1]


def _is_block(module: nn.Module, uses: collections.Counter[nn.Parameter]) -> bool:
    runs = type(module).forward is not nn.Module.forward
    parameters = list(module.parameters())
    composite = next(module.children(), None) is not None
    return runs and composite and bool(parameters) and all(uses[p] == 1 for p in parameters)
