"""Precision plugins for Lightning's ``Trainer`` and for Fabric."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning import fabric, pytorch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from safetrain.errors import ConfigError
from safetrain.mixed_precision import MixedPrecision
from safetrain.precision.policy import Policy, chosen_policy
from safetrain.runtime.tensors import map_tensors, tensors_in, widen

_LIGHTNING_NAMES: dict[str, Any] = {"fp16": "16-mixed", "bf16": "bf16-mixed", "fp32": "32-true"}


class _Accumulating(MixedPrecision):
    """Applies the good micro-batches of an update whose last one has been dropped."""

    _has_accepted = False  # Since the last update.

    def backward(self, fn_or_loss: Any, **options: Any) -> Any:
        result = super().backward(fn_or_loss, **options)
        self._has_accepted |= not self.dropped
        return result

    def differentiate(
        self,
        loss: Any,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> Any:
        """``backward`` with the arguments of ``Tensor.backward``, which Lightning hands on."""
        if callable(loss) and (create_graph or gradient is not None):
            raise ConfigError("gradient and create_graph need a tensor, and not a function")
        if gradient is not None:
            loss = (widen(loss) * gradient.detach()).sum()
        inputs = inputs if inputs is None or isinstance(inputs, Tensor) else list(inputs)
        result = self.backward(loss, retain_graph=retain_graph or create_graph, inputs=inputs)
        if create_graph and not self.dropped:  # The values are the guard's; this adds their graph.
            leaves = list(tensors_in(inputs)) or self._engine.tree.parameters.values()
            trained = [each for each in leaves if each.requires_grad and each.grad is not None]
            with self.autocast():
                found = torch.autograd.grad(loss, trained, create_graph=True, allow_unused=True)
            for leaf, each in zip(trained, found, strict=True):
                if each is not None and leaf.grad is not None:
                    leaf.grad = leaf.grad + (each - each.detach()).nan_to_num()
        return result

    def finish_accumulating(self) -> bool:
        """Whether there is an update to apply."""
        if self._dropped and self._has_accepted:
            self._dropped = False
            self._parallel.average_gradients(self._parallel.replicated)
        self._has_accepted = False
        return not self._dropped


class _Plugin(fabric.plugins.Precision):
    """What the two plugins share. The arguments are those of ``MixedPrecision``."""

    def __init__(self, policy: Policy | None = None, **policy_fields: Any) -> None:
        self.policy = chosen_policy(policy, policy_fields)
        self.precision = _LIGHTNING_NAMES[self.policy.dtype]
        self._mixed: _Accumulating | None = None

    @property
    def mixed(self) -> _Accumulating:
        """The ``MixedPrecision`` at work, for its ``promoted``, ``events`` and ``summary()``."""
        if self._mixed is None:
            self._mixed = self._build()
        return self._mixed

    def _build(self) -> _Accumulating:
        raise ConfigError(
            f"{type(self).__name__} has no model yet; give TrainerPrecision to a Trainer and call "
            "fit(), or FabricPrecision to Fabric and call setup()"
        )

    def forward_context(self) -> contextlib.AbstractContextManager[None]:
        return self.mixed.autocast()

    def state_dict(self) -> dict[str, Any]:
        return self.mixed.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.mixed.load_state_dict(state_dict)


class TrainerPrecision(_Plugin, pytorch.plugins.Precision):
    """``Trainer(plugins=TrainerPrecision())``.

    With automatic optimization ``training_step`` is repaired and replayed, so it may run several
    times. With manual optimization an overflow costs its batch, and is repaired for the next;
    ``safetrain.wrap(module)`` in place of the plugin loses none.
    """

    _module: pytorch.LightningModule | None = None
    _replayer: _Replayer | None = None

    def connect(
        self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Any], list[Any]]:
        module = next(each for each in model.modules() if isinstance(each, pytorch.LightningModule))
        if is_overridden("backward", module):
            raise ConfigError(
                f"{type(module).__name__} overrides backward(), which would bypass the loss scale; "
                "use on_after_backward, or manual optimization"
            )
        self.teardown()
        # test() after fit() connects again, and must keep the promotions.
        state = self.state_dict() if module is self._module else None
        self._mixed, self._module = _Accumulating(model, optimizers, self.policy), module
        if state is not None:
            self.load_state_dict(state)
        if module.automatic_optimization and optimizers:
            self._replayer = _Replayer(self._mixed, module, optimizers[0])
        return model, optimizers, lr_schedulers

    def backward(  # type: ignore[override]
        self,
        tensor: Tensor,
        model: pytorch.LightningModule,
        optimizer: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not (self._replayer and self._replayer.deliver_gradients()):
            self.mixed.differentiate(tensor, *args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self,
        optimizer: Any,
        model: pytorch.LightningModule,
        closure: Callable[[], Any],
        **kwargs: Any,
    ) -> Any:
        def evaluate() -> Any:
            loss = closure()
            if not self.mixed.finish_accumulating():
                raise _Dropped
            self._after_closure(model, optimizer)  # Hooks and clipping see true gradients.
            return loss

        with contextlib.suppress(_Dropped):
            if model.automatic_optimization:
                return optimizer.step(closure=evaluate, **kwargs)
            # This is inside training_step's autocast block, which MixedPrecision.step leaves.
            if isinstance(optimizer, torch.optim.LBFGS):
                return self.mixed.step(optimizer, closure=self.mixed.autocast()(evaluate))
            loss = evaluate()
            self.mixed.step(optimizer)
            return loss
        return None

    def teardown(self) -> None:
        if self._replayer is not None:
            self._replayer.remove()
        self._replayer = None


class _Dropped(Exception):
    """Leaves ``optimizer.step`` before it updates anything."""


class _Replayer:
    """Stands in for the strategy's ``training_step``, and has the guard settle each batch.

    The closure of ``optimizer_step`` cannot be what is replayed: under gradient accumulation it
    holds only the last batch. So backward runs here, ahead of Lightning's own call.
    """

    def __init__(
        self, mixed: MixedPrecision, module: pytorch.LightningModule, optimizer: Any
    ) -> None:
        self.mixed, self.module, self.optimizer = mixed, module, optimizer
        self.trainer = module.trainer
        self._held: list[tuple[Tensor, Tensor]] | None = None
        self._training_step = self.trainer.strategy.training_step
        vars(self.trainer.strategy)["training_step"] = self

    def remove(self) -> None:
        del vars(self.trainer.strategy)["training_step"]

    def __call__(self, *args: Any) -> Any:
        self._held = None
        if any(isinstance(each, Iterator) for each in args):  # A replay would take another batch.
            return self._training_step(*args)
        trainer = self.trainer
        index = trainer.fit_loop.epoch_loop.batch_idx
        # Lightning zeroes the gradients between the step and backward: too late for old ones, and
        # fatal to the new.
        zeroes = index % trainer.accumulate_grad_batches == 0
        if zeroes:
            self.module.optimizer_zero_grad(trainer.current_epoch, index, self.optimizer)
        output = self._settle(args)
        groups = self.optimizer.param_groups if zeroes else []
        self._held = [(p, p.grad) for each in groups for p in each["params"] if p.grad is not None]
        for parameter, _ in self._held:
            parameter.grad = None
        return output

    def deliver_gradients(self) -> bool:
        """Finish the batch's backward pass. False if it has not had one."""
        held, self._held = self._held, None
        for parameter, gradient in held or ():
            parameter.grad = gradient
        return held is not None

    def _settle(self, args: tuple[Any, ...]) -> Any:
        def loss_and_output() -> tuple[Tensor, Any]:
            reports.rewind()
            output = self._training_step(*args)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if not isinstance(loss, Tensor):  # Lightning skips the batch, or names the mistake.
                return torch.zeros((), device=self.module.device), output
            return widen(loss) / self.trainer.accumulate_grad_batches, output

        with _Reports(self.module) as reports:
            result = self.mixed.backward(loss_and_output)
            if self.mixed.dropped:
                reports.rewind()
        return result[1] if isinstance(result, tuple) else result


class _Reports:
    """Lets only the last pass of a batch reach ``self.log``."""

    def __init__(self, module: pytorch.LightningModule) -> None:
        self._module = module
        self._calls: list[Callable[[], None]] = []
        self._log = module.log

    def __enter__(self) -> _Reports:
        self._replaced = vars(self._module).get("log")
        vars(self._module)["log"] = self._record
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        del vars(self._module)["log"]
        if self._replaced is not None:
            vars(self._module)["log"] = self._replaced
        for call in self._calls if error is None else ():
            call()

    def rewind(self) -> None:
        self._calls.clear()

    def _record(self, *args: Any, **kwargs: Any) -> None:
        self._calls.append(functools.partial(self._log, *args, **kwargs))


class FabricPrecision(_Plugin):
    """``Fabric(plugins=FabricPrecision())``.

    ``fabric.backward(loss)`` loses a batch to an overflow, and repairs it for the next.
    ``fabric.backward(lambda: ...)`` replays it. Fabric returns nothing from either, so what
    ``MixedPrecision.backward`` returned is kept as ``result``.
    """

    def __init__(self, policy: Policy | None = None, **policy_fields: Any) -> None:
        super().__init__(policy, **policy_fields)
        self.result: Any = None
        self._modules: list[nn.Module] = []
        self._watch = contextlib.ExitStack()

    def convert_module(self, module: nn.Module) -> nn.Module:
        self._modules.append(module)
        self._mixed = None
        # Fabric is about to wrap the module in DDP, and never shows a plugin the wrapper.
        self._watch.enter_context(register_module_module_registration_hook(self._find_wrapper))
        return module

    def _find_wrapper(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel):
            self._modules = [parent if each is child else each for each in self._modules]

    def _build(self) -> _Accumulating:
        self._watch.close()
        if not self._modules:
            return super()._build()
        modules = self._modules[0] if len(self._modules) == 1 else self._modules
        return _Accumulating(modules, policy=self.policy)

    def convert_output(self, data: Any) -> Any:
        return map_tensors(widen, data)

    def backward(self, tensor: Any, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self.result = self.mixed.differentiate(tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> bool:
        self.mixed.finish_accumulating()
        return self.mixed.step(optimizer, **kwargs)
