"""The bytes that a step's operators read and write, as they would with a GPU's 16-bit kernels."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from contenders import Plain, TorchAmp
from networks import Workload
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from safetrain import emulation
from safetrain.emulation.recomputed import call_widened
from safetrain.runtime.tensors import HALF, Args, Kwargs, map_call, tensors_in, widen

_SLOW_IN_16_BITS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_NO_TRAFFIC = re.compile(r"(new_)?empty.*|_unsafe_view|_local_scalar_dense|_record_function.*")
_SHAPE_ONLY = re.compile(r".*_like|new_.*")  # These write their result and read nothing.
_OVERWRITE = {"copy_", "fill_", "zero_", "_foreach_copy_"}  # These do not read their target.


class CudaAmp(TorchAmp):
    """torch.amp under CUDA's rules, on the CPU.

    Both devices narrow the same matmuls, but CUDA also widens softmax, norms, sums and others.
    """

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, compiled=False, dtype=torch.float16)
        header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
        self.rules = _CudaRules(_listed(header, "FP32"), _listed(header, "FP32_SET_OPT_DTYPE"))

    def loss(self) -> Tensor:
        with self.rules:
            return super().loss()


def bytes_moved(contender: Plain) -> Counter[str]:
    """By operator, in a step after the first."""
    with emulation.forced(native=True), _Traffic() as traffic:
        contender.step()
        traffic.moved.clear()
        contender.step()
    return traffic.moved


def _listed(header: str, policy: str) -> set[str]:
    """The operators of one of CUDA autocast's lists, from the header that torch ships."""
    (macro,) = re.findall(rf"#define AT_FORALL_{policy}\(_\)((?:.*\\\n)+.*)", header)
    return set(re.findall(r"_\((\w+)", macro))


class _CudaRules(TorchFunctionMode):
    def __init__(self, widened: set[str], accumulated: set[str]) -> None:
        super().__init__()
        self.widened, self.accumulated = widened, accumulated

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self.widened:
            args, kwargs = map_call(widen, args, kwargs)
        elif name in self.accumulated and args[0].dtype in HALF and not kwargs.get("dtype"):
            kwargs = {**kwargs, "dtype": torch.float32}
        return func(*args, **kwargs)


class _Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _SLOW_IN_16_BITS:  # Counted as a native kernel, but computed at a usable speed.
            result = call_widened(func, args, kwargs, args[0].dtype)
        else:
            result = func(*args, **kwargs)
        if not func.is_view and not _NO_TRAFFIC.fullmatch(name):
            read = () if _SHAPE_ONLY.fullmatch(name) else args[1:] if name in _OVERWRITE else args
            written = args[0] if name.endswith("_") else result
            self.moved[name] += sum(map(_stored_bytes, tensors_in((read, kwargs, written))))
        return result


def _stored_bytes(tensor: Tensor) -> int:
    """A broadcast tensor is read from memory only once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
