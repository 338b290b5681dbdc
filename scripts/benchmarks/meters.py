"""What a training step costs: time, memory and reads from the device."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from contenders import Plain
from torch import Tensor

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
_READS = ("item", "tolist", "__bool__", "__float__", "__int__")


def step_times(
    contenders: Mapping[str, Plain], rounds: int, seconds: float, clock: str
) -> dict[str, list[float]]:
    """Times of steps taken in turn, so that a busy moment slows every contender alike.

    One that has used ``seconds`` sits out the later rounds: some are a hundred times slower.
    """
    now = CLOCKS[clock]
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, contender) in itertools.product(range(rounds), contenders.items()):
        if sum(times[name]) < seconds:
            _wait_for(contender.device)
            start = now()
            contender.step()
            _wait_for(contender.device)
            times[name].append(now() - start)
    return times


def compared(times: Sequence[float], baseline: Sequence[float]) -> str:
    """The median, over rounds, of a step's time over the baseline's; then the median time."""
    ratio = statistics.median(ours / theirs for ours, theirs in zip(times, baseline, strict=False))
    return f"{ratio:.2f} ({statistics.median(times) * 1e3:,.1f} ms)"


def saved_activations(contender: Plain) -> int:
    """Bytes that autograd keeps for backward in a step, but for tensors shaped like a weight."""
    weights = {tuple(sorted(param.shape)) for param in contender.model.parameters()}
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        if tuple(sorted(tensor.shape)) not in weights:
            # Holding the storage keeps its address from being used again.
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    forward = contender.forward

    def watched(*batch: Tensor) -> Tensor:
        storages.clear()  # An audited step makes several passes.
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = forward(*batch)
        passes.append(sum(storage.nbytes() for storage in storages.values()))
        return loss

    passes: list[int] = []
    with mock.patch.object(contender, "forward", watched):
        contender.step()
    return max(passes)


def peak_memory(contender: Plain) -> int:
    """Bytes in tensors at a step's worst moment, with the weights and the optimizer's state."""
    resident = sum(tensor.nbytes for tensor in contender.resident())
    if contender.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(contender.device)
        before = torch.cuda.memory_allocated(contender.device)
        contender.step()
        return resident + torch.cuda.max_memory_allocated(contender.device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs every start and stop.
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as profile:
        contender.step()
    assert profile is not None and profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return resident + max(itertools.accumulate(changes))


def host_reads(contender: Plain) -> int:
    """How often Python reads a tensor in a step. On a GPU, each read waits for the device."""
    on_host = {id(state["step"]) for state in contender.optimizer.state.values()}
    count = depth = 0

    def counting(read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def counted(tensor: Tensor) -> Any:
            nonlocal count, depth
            count += depth == 0 and id(tensor) not in on_host
            depth += 1  # A function mode calls it again.
            try:
                return read(tensor)
            finally:
                depth -= 1

        return counted

    with contextlib.ExitStack() as patches:
        for name in _READS:
            patches.enter_context(mock.patch.object(Tensor, name, counting(getattr(Tensor, name))))
        contender.step()
    return count


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
