"""A step of play as one CUDA graph. Its hundred kernels take far longer to launch than to run."""

from collections.abc import Callable

import torch
from torch import Tensor

from .rssm import State
from .spaces import Steps

Act = Callable[[Steps, State], tuple[Tensor, State]]


class CapturedActing:
    """Gives what ``act`` gives, for steps of one shape. The next call overwrites the result.

    ``act`` must not wait for the device, and must find its weights at the same addresses.
    """

    def __init__(self, act: Act, step: Steps, state: State) -> None:
        device = state.recurrent.device
        self._step = {key: value.to(device, copy=True) for key, value in step.items()}
        self._state = State(*(part.clone() for part in state))
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([device]), torch.cuda.stream(stream):
            act(self._step, self._state)  # cuBLAS sets a stream up at its first call.
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._result = act(self._step, self._state)

    def __call__(self, step: Steps, state: State) -> tuple[Tensor, State]:
        for key, value in step.items():
            self._step[key].copy_(value, non_blocking=True)
        for fixed, part in zip(self._state, state, strict=True):
            fixed.copy_(part)
        self._graph.replay()
        return self._result
