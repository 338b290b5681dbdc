"""Convolutions, TF32, grouped matmuls and the fused optimizer."""

import contextlib
import math

import torch
from torch import backends, nn

import safetrain
from tests.probes.probe import BOTH, WITH_BF16, alarms
from tests.probes.training import Setup, brief, flat_gradient, mlp, mse, relative


def conv_benchmark(probe):
    """cudnn.benchmark and channels_last, with atomics in backward. Statistics move once a step."""

    def block(inputs, **options):
        conv = nn.Conv2d(inputs, 32, 3, padding=1, bias=False, **options)
        return conv, nn.BatchNorm2d(32), nn.SiLU()

    def build():
        return nn.Sequential(
            *block(3, stride=2),
            *block(32, groups=32),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            *block(32),
            nn.ConvTranspose2d(32, 8, 2, 2),
            nn.AdaptiveAvgPool2d(3),
        ).to(memory_format=torch.channels_last)

    def data(step):
        x, y = probe.regression((8, 3, 32, 32), (8, 8, 3, 3))(step)
        return x.contiguous(memory_format=torch.channels_last), y

    with backends.cudnn.flags(enabled=True, benchmark=True):
        runs = probe.compare("convolutions", Setup(build, data), doors=WITH_BF16)
    for door, run in runs.items():
        drift = relative(run.model[1].running_var, runs["fp32"].model[1].running_var)
        count = int(run.model[1].num_batches_tracked)
        kept = all(p.grad is None or p.grad.stride() == p.stride() for p in run.model.parameters())
        text = f"{door}: variance off by {drift:.2g}, {count} of 8 batches, strides kept: {kept}"
        probe.note(text, fault=drift > 0.01 or count != 8 or not kept)


class ThreeKinds(nn.Module):
    """One layer for each of torch's TF32 switches."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 3, padding=1)
        self.rnn, self.linear = nn.GRU(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.linear(self.rnn(self.conv(x).flatten(2).permute(2, 0, 1))[0])


def _tf32_settings():
    """Without the older spellings that raise once the newer ones have been used."""
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    found = [each.fp32_precision for each in (backends, matmul, cudnn, cudnn.conv, cudnn.rnn)]
    older = lambda: matmul.allow_tf32, lambda: cudnn.allow_tf32, torch.get_float32_matmul_precision
    for getter in older:
        with contextlib.suppress(RuntimeError):
            found.append(getter())
    return found


def _use_the_new_api():
    torch.set_float32_matmul_precision("highest")
    backends.fp32_precision = backends.cuda.matmul.fp32_precision = "tf32"


def tf32_by_user(probe):
    """An fp32 place is exact in both directions under each spelling, and the settings come back."""
    data = probe.regression((16, 64, 4, 4), (16, 16, 64))
    setup = Setup(ThreeKinds, data, steps=3, policy={"fp32_modules": ["conv", "rnn", "linear"]})
    torch.manual_seed(0)
    exact, (x, y) = ThreeKinds().to(probe.device).double(), data(setup.steps)
    (exact(x.double()) - y).square().mean().backward()
    spellings = {
        "default": lambda: None,
        "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
        "high": lambda: torch.set_float32_matmul_precision("high"),
        "new API": _use_the_new_api,
    }
    for label, switch in spellings.items():
        switch()
        before = _tf32_settings()
        for door in BOTH:
            run = probe.train(door, setup)
            error = math.inf if run.error else relative(run.gradients[-1], flat_gradient(exact))
            problems = [*filter(None, [run.error]), *alarms(run)]
            if _tf32_settings() != before:
                problems.append(f"the settings went from {before} to {_tf32_settings()}")
            text = "; ".join([f"[{label}] {door} {error:.1e} against fp64", *problems])
            probe.note(text, fault=error > 3e-5 or bool(problems))


def moe_grouped_mm(probe):
    """transformers' experts use torch._grouped_mm, whose CUDA kernel is for bf16."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    def build():
        config = Qwen3MoeConfig(
            vocab_size=128,
            hidden_size=64,
            moe_intermediate_size=32,
            num_hidden_layers=1,
            head_dim=16,
            num_attention_heads=4,
            num_key_value_heads=2,
            num_experts=4,
            num_experts_per_tok=4,
            use_cache=False,
        )
        model = Qwen3MoeForCausalLM(config)
        model.set_experts_implementation("grouped_mm")
        return model

    def data(step):
        left_padded = torch.arange(24) >= torch.tensor([0, 0, 3, 9])[:, None]
        tokens = (probe.randn(4, 24, seed=step).abs() * 1000).long() % 128
        return tokens, left_padded.long().to(probe.device)

    def loss(model, tokens, mask):
        result = model(input_ids=tokens, attention_mask=mask, labels=tokens)
        return result.loss, result.logits

    probe.compare("Qwen3-MoE", Setup(build, data, loss), doors=WITH_BF16)


def _twelve_updates(probe, door, scaler_class, optimizer_class, **options):
    """How the weights moved, and the optimizer's count. The fifth batch is NaN, or left out."""
    torch.manual_seed(0)
    model = mlp().to(probe.device)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = optimizer_class(model.parameters(), lr=1e-3, **options)
    scaler = scaler_class(probe.device.type, init_scale=1024.0, enabled=door != "fp32")
    if "wrap" in door:
        safetrain.wrap(model)
    for step in range(1, 13):
        if step == 5 and door == "fp32":
            continue
        x, y = probe.regression()(step)
        optimizer.zero_grad()
        with torch.autocast(probe.device.type, torch.float16, enabled="amp" in door):
            loss, _ = mse(model, x * math.nan if step == 5 else x, y)
        scaler.scale(loss).backward()
        if step % 2:  # Both of a fused optimizer's ways: with a grad_scale, and without.
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    moved = nn.utils.parameters_to_vector(model.parameters()).detach() - start
    return moved, int(optimizer.state[next(model.parameters())]["step"])


def fused_adamw_scaler(probe):
    """Real updates through each scaler and each fused optimizer."""
    torchs, fused = (torch.amp.GradScaler, torch.optim.AdamW), {"fused": True}
    ours = safetrain.GradScaler, safetrain.optim.AdamW
    exact, _ = _twelve_updates(probe, "fp32", *torchs)
    amp = relative(_twelve_updates(probe, "amp", *torchs, **fused)[0], exact)
    cases = {
        "wrap, torch's both": ("wrap", *torchs, fused),
        "wrap in autocast": ("wrap+amp", *torchs, fused),
        "our scaler": ("amp", ours[0], torchs[1], fused),
        "our AdamW": ("amp", torchs[0], ours[1], fused),
        "wrap, ours, foreach": ("wrap", *ours, {"foreach": True, "capturable": probe.cuda}),
    }
    for label, (*arguments, options) in cases.items():
        try:
            moved, steps = _twelve_updates(probe, *arguments, **options)
        except Exception as error:
            probe.note(f"[{label}] {brief(error)}", fault=True)
        else:
            error = relative(moved, exact)
            text = f"[{label}] update {error:.2g}, amp {amp:.2g}, {steps} of 11 steps"
            probe.note(text, fault=error > max(0.05, 3 * amp) or steps != 11)


PROBES = (conv_benchmark, tf32_by_user, moe_grouped_mm, fused_adamw_scaler)
