"""What takes the place of ``forward`` on the modules of an fp16 model, and of its copies."""

from __future__ import annotations

from torch import nn

from safetrain.runtime.tensors import Function


class StandIn:
    """Replaces one module's ``forward``, so that ``half.encoder(x)`` is covered too."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Function | None = vars(module).get("forward")
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Function:
        """The module's own method, under the name at which libraries read its signature."""
        return self.replaced or type(self.module).forward.__get__(self.module)


def remove_from(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), StandIn):
            del vars(module)["forward"]
            if forward.replaced is not None:
                vars(module)["forward"] = forward.replaced
