"""CUDA graphs for the simulated devices, as ``tests/cases/graphs.py`` has found them on a GPU.

A capture records the device's operators and runs none of them. A replay runs them on the same
memory, with the same Python numbers, moves no version counter, and counts as one launch. Streams
do nothing, and graphs share no memory.
"""

import contextlib
import math

import torch
from torch import Tensor, cuda
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_cuda import library

_capturing, _strict, _broken = [], [], []
_kernels = torch.library.Library("aten", "IMPL")


def install():
    warn_of_waits = cuda.set_sync_debug_mode

    def set_sync_debug_mode(mode):
        """The device cannot raise from its observer, so a mode in Python does."""
        _leave(_strict)
        warn_of_waits(mode)
        if mode in ("error", 2):
            _strict.append(RefusesWaits().__enter__())

    cuda.set_sync_debug_mode = set_sync_debug_mode
    _kernels.impl("native_dropout", _dropout, "CUDA")
    cuda.CUDAGraph, cuda.graph, cuda.graph_pool_handle = CUDAGraph, graph, lambda: (0, 0)
    cuda.Stream, cuda.stream = Stream, lambda stream: contextlib.nullcontext()
    cuda.current_stream = lambda device=None: Stream()
    cuda.is_current_stream_capturing = lambda: bool(_capturing)
    cuda.graphs.is_current_stream_capturing = cuda.is_current_stream_capturing


def reset():
    """Mends the generator after a failed capture. A real one needs a new process."""
    _leave(_broken)


def _leave(modes):
    while modes:
        modes.pop().__exit__(None, None, None)


def _memory(tensor):
    """A kernel's argument: an address on the device, or a number read from the host at once."""
    return tensor.data if tensor.is_cuda else tensor.detach().clone()


def _on_device(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.is_cuda]


def _without_waiting(func, args, kwargs, refusal):
    with library.counting() as counts:
        result = func(*args, **kwargs)
    if counts["sync"].total():
        raise RuntimeError(f"{refusal}: {func.name()}")
    return result


class Hardware(TorchDispatchMode):
    """A mode that stands for the device, so the compiler must work as if it were not there."""

    @classmethod
    def ignore_compile_internals(cls):
        return True


class RefusesWaits(Hardware):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _without_waiting(func, args, kwargs or {}, "called a synchronizing CUDA operation")


class BrokenGenerator(Hardware):
    """What a capture leaves behind when it has met a read."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and _on_device(result):
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        return result


class Recorder(Hardware):
    def __init__(self):
        super().__init__()
        self.kernels = []
        self.before = {}  # Outside memory, by its address.
        self.made = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        given = {each.untyped_storage().data_ptr(): each for each in _on_device((args, kwargs))}
        if func._schema.is_mutable or "batch_norm" in func.name():  # Its schema hides the write.
            for address in given.keys() - self.made - self.before.keys():
                storage = given[address].untyped_storage()
                size = storage.nbytes() // given[address].element_size()
                whole = given[address].data.as_strided((size,), (1,), 0)
                self.before[address] = whole, whole.clone()
        result = _without_waiting(func, args, kwargs, "not permitted when stream is capturing")
        found = enumerate(_on_device(result))
        new = {n: each.data for n, each in found if each.untyped_storage().data_ptr() not in given}
        self.made.update(each.untyped_storage().data_ptr() for each in new.values())
        if (given or new) and torch.Tag.inplace_view not in func.tags:
            self.kernels.append((func, *tree_map_only(Tensor, _memory, (args, kwargs)), new))
        return result

    def undo(self):
        for memory, value in self.before.values():
            memory.copy_(value)
        for *_, new in self.kernels:
            for each in new.values():
                each.fill_(math.nan if each.is_floating_point() else 0)


class CUDAGraph:
    def __init__(self):
        self.reset()

    def reset(self):
        self.kernels = None

    def pool(self):
        return 0, 0

    def replay(self):
        if self.kernels is None:
            raise RuntimeError("called CUDAGraph::replay without a preceding successful capture")
        library.report("launch", "graph")
        plain = torch._C.DisableTorchFunction, torch._C._DisableAutocast
        with library.unobserved(), torch.no_grad(), plain[0](), plain[1]():
            for func, args, kwargs, new in self.kernels:
                results = _on_device(func(*args, **kwargs))
                for index, memory in new.items():
                    memory.copy_(results[index])


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, **_):
    recorder, states = Recorder(), [each.get_state() for each in cuda.default_generators]
    _capturing.append(recorder)
    broke = False
    try:
        with recorder:
            yield
        cuda_graph.kernels = recorder.kernels
    except RuntimeError as error:
        broke = "stream is capturing" in str(error) and "copy" not in str(error)
        raise
    finally:
        _capturing.pop()
        recorder.undo()
        for generator, state in zip(cuda.default_generators, states, strict=True):
            generator.set_state(state)
        if broke:
            _broken.append(BrokenGenerator().__enter__())


class Stream:
    def __init__(self, *_, **__): ...
    def wait_stream(self, other): ...
    def synchronize(self): ...


def _dropout(x, p, train):
    """The CPU's kernel would draw from the host's generator."""
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept
