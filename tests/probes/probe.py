"""What a probe is given: a device, seeded data on it, and a judge of its runs."""

import contextlib
import dataclasses

import torch

from safetrain import emulation
from tests.probes.training import relative, train

# The events that a healthy model must not have.
ALARMS = {"promoted", "dropped", "audit", "inaccurate", "audit_skipped", "fp32_replay", "overflow"}
BOTH = ("wrap", "mp")
WITH_BF16 = (*BOTH, "wrap:bf16")


class Probe:
    def __init__(self, device):
        self.device = torch.device(device)
        self.cuda = self.device.type == "cuda"
        self.faults = []

    def note(self, text, *, fault=False):
        print(f"{'FAULT' if fault else 'ok'} {text}", flush=True)
        if fault:
            self.faults.append(text)

    def randn(self, *shape, seed=0):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def regression(self, inputs=(128, 64), outputs=(128, 16), *, gains=(1, 1)):
        """Batches of those shapes, by step. The default shapes are those of ``mlp()``."""
        return lambda step: (
            gains[0] * self.randn(*inputs, seed=step),
            gains[1] * self.randn(*outputs, seed=1000 + step),
        )

    def native_kernels(self):
        """On a CPU, torch's own 16-bit kernels in place of safetrain's emulation."""
        return contextlib.nullcontext() if self.cuda else emulation.forced(native=True)

    def train(self, door, setup):
        return train(door, setup, self.device)

    def compare(self, label, setup, *, doors=BOTH, tolerance=0.02, allowed=(), reference=None):
        """Judges each door against fp32 and what torch.amp manages, and returns the runs by door.

        ``allowed`` names events that are no fault here, and ``reference`` changes fp32's setup.
        """
        exact = self.train("fp32", dataclasses.replace(setup, **reference or {}))
        runs = {"fp32": exact}
        if exact.error:
            self.note(f"[{label}] not judged, since plain fp32 fails: {exact.error}", fault=True)
            return runs
        for door in doors:
            rival = "amp:bf16" if "bf16" in door else "amp"
            amp = runs[rival] = runs.get(rival) or self.train(rival, setup)
            ours = runs[door] = self.train(door, setup)
            (error, step), (amp_error, _) = _worst(ours, exact), _worst(amp, exact)
            # bf16 is coarser, and no door need be much closer than a torch.amp that works.
            limits = tolerance * (4 if "bf16" in door else 1), 3 * amp_error * (amp_error < 0.3)
            problems = [ours.error] if ours.error else []
            problems += ["wrong gradient"] * (error > max(limits))
            problems += alarms(ours, allowed)[:1]
            problems += sorted(ours.warnings - amp.warnings - exact.warnings)[:1]
            figures = f"{error:.2g} on step {step}, amp {amp.error or f'{amp_error:.2g}'}"
            self.note("; ".join([f"[{label}] {door} {figures}", *problems]), fault=bool(problems))
        return runs


def alarms(run, allowed=()):
    found = (event for event in run.events if event.kind in ALARMS - set(allowed))
    return [f"{event.kind}: {event.message[:170]}" for event in found]


def _worst(run, exact):
    """The largest relative error, and its step. Masks differ by dtype, so a gain is the judge."""
    errors = run.gain_errors or list(map(relative, run.gradients, exact.gradients))
    return max(((error, step) for step, error in enumerate(errors, 1)), default=(0.0, 0))
