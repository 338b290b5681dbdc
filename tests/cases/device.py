"""Faults that only a CUDA device shows, real or simulated. Each case takes a door's class.

What a case tests is inside its model, so that ``wrap`` has to guard it too.
"""

import contextlib
import contextvars
import gc
import itertools
import math
import warnings

import torch
import torch.nn.functional as F
from torch import cuda, nn

from safetrain import MixedPrecision, unwrap, wrap
from tests.cases.models import CASES
from tests.cases.more_models import Net

DEVICE_CASES = {}


def device_case(case):
    DEVICE_CASES[case.__name__] = case
    return case


def is_simulated():
    return cuda.get_device_name() == "simulated"


def stack(width, depth):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def reset_peak():
    gc.collect()
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()


@contextlib.contextmanager
def memory_limit(size):
    cuda.empty_cache()
    cuda.set_per_process_memory_fraction(size / cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        cuda.set_per_process_memory_fraction(1.0)


def waits(run):
    """How often ``run`` makes the host wait for the device."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def kinds(precision):
    return {event.kind for event in precision.events}


# ---- A batch that fits in 16 bits only


def within_amps_memory(mixed, *, weight=0.1, gain=1):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), stack(64, 24), nn.Linear(64, 1))
    # A real allocator's blocks and cuBLAS's workspaces would outweigh a small batch.
    model, x = model.cuda(), gain * torch.randn(2**11 if is_simulated() else 2**18, 64).cuda()

    def loss():
        return weight * (model(x) - 1).square().mean()

    reset_peak()
    (1024 * torch.autocast("cuda", torch.float16)(loss)()).backward()
    model.zero_grad()
    with memory_limit(1.3 * cuda.max_memory_reserved()):
        precision = mixed(model)
        precision.backward(loss)
    assert "audit_skipped" not in kinds(precision), precision.events[-1].message
    return precision


@device_case
def tight_memory_scale_too_high(mixed):
    assert not within_amps_memory(mixed, weight=10).dropped


@device_case
def tight_memory_overflow(mixed):
    precision = within_amps_memory(mixed, gain=1e5)
    assert not precision.dropped and precision.promoted == ["0"], precision.promoted


@device_case
def tight_memory_bad_batch(mixed):
    assert within_amps_memory(mixed, gain=math.nan).dropped


# ---- Kernels that assert, after which the process cannot use the device


def after(mixed, head, gain=1):
    body = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 5))
    model, x = Net(lambda m, x: head(m.body(x)), body=body).cuda(), gain * torch.randn(16, 4).cuda()
    precision = mixed(model)
    precision.backward(lambda: model(x))
    cuda.synchronize()
    return precision


@device_case
def overflow_becomes_an_index(mixed):
    def two_hot(y):
        below = (y[:, :1].detach().clamp(-1, 1) * 1.5 + 2).floor().long()
        return -y.log_softmax(-1).gather(1, below).mean()

    assert not after(mixed, two_hot, 1e6).dropped


@device_case
def overflow_reaches_a_bce_target(mixed):
    def head(y):
        return F.binary_cross_entropy(y.sigmoid(), y.detach().sigmoid().flip(0))

    assert not after(mixed, head, 1e6).dropped


@device_case
def overflow_reaches_bernoulli(mixed):
    def head(y):
        return (torch.empty_like(y).bernoulli_(y.detach().sigmoid()) * y).mean()

    assert not after(mixed, head, 1e6).dropped


@device_case
def probabilities_underflow_to_zero(mixed):
    def head(y):
        return y.gather(1, torch.multinomial((y - 25).sigmoid(), 1)).mean()

    assert not after(mixed, head).dropped


@device_case
def users_own_bad_label_is_not_hidden(mixed):
    """The error that reaches the user is the first, not one from a replay on the dead device."""
    passes, labels = itertools.count(), torch.full((16,), 9).cuda()

    def head(y):
        next(passes)
        return F.cross_entropy(y, labels)

    try:
        after(mixed, head)
    except RuntimeError as error:
        # A real device reports the assert at some later call, and names no kernel.
        assert ("nll_loss" if is_simulated() else "CUDA error") in str(error), str(error)
        assert next(passes) == 1, "the batch was replayed"
    else:
        raise AssertionError("no error")


# ---- Kernels that take 16 bits alone, as flash attention does


@torch.library.custom_op("cases::half_only", mutates_args=())
def half_only(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    if torch.float32 in (query.dtype, key.dtype):
        raise RuntimeError("this kernel supports fp16 and bf16 only")
    return query + key


half_only.register_autograd(lambda context, gradient: (gradient, gradient))


@device_case
def grouped_keys_reach_the_kernel_in_16_bits(mixed):
    def forward(m, x):
        return half_only(m.query(x), m.key(x).repeat_interleave(2, -1)).mean()

    model = Net(forward, query=nn.Linear(8, 8), key=nn.Linear(8, 4)).cuda()
    precision, x = mixed(model), torch.randn(16, 8).cuda()
    precision.backward(lambda: model(x))
    assert not (precision.dropped or precision.promoted), precision.events


@device_case
def audit_works_beside_such_a_kernel(mixed):
    def forward(m, x, *batch):
        return m.rotary(*batch) + 0 * half_only(m.extra(x), m.extra(x)).sum()

    case = CASES["rotary_long_positions"]()
    model = Net(forward, rotary=case.model, extra=nn.Linear(8, 8)).cuda()
    precision, batch = mixed(model), [each.cuda() for each in (torch.randn(16, 8), *case.batch)]
    precision.backward(lambda: model(*batch))
    assert precision.promoted, f"only {kinds(precision)}"


# ---- Backward runs on another thread


@device_case
def gradient_penalty_beside_a_compiled_module(mixed):
    """Autograd numbers its nodes by thread, so the penalty's look older than the pass."""
    models = nn.ModuleList([stack(8, 2), stack(8, 2)]).cuda()
    encoder, critic = torch.compile(models[0], backend="aot_eager"), models[1]
    precision, x = mixed(models), torch.randn(16, 8).cuda()

    def loss(*, penalised):
        if not penalised:
            return critic(encoder(x)).mean()
        z = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(critic(z).sum(), z, create_graph=True)
        return critic(encoder(x)).mean() + slope.square().mean()

    for step in range(8):
        precision.backward(lambda: loss(penalised=step % 2 == 1))
    assert "fp32_replay" not in kinds(precision)


# ---- Waiting and copying


@device_case
def evaluation_waits_once_a_call(mixed):
    model, x = stack(8, 20).cuda().eval(), torch.randn(4, 8).cuda()
    precision = mixed(model)

    def evaluate():
        with torch.no_grad(), precision.autocast():
            model(x)

    counts = [waits(evaluate) for _ in range(3)]
    assert counts[-1] <= 2, f"{counts[-1]} waits"


@device_case
def large_buffer_is_not_copied_every_step(mixed):
    """As a contrastive queue or a memory bank, which the pass only reads."""
    model = Net(lambda m, x: (m.layer(x) - m.bank[:4]).mean(), layer=nn.Linear(8, 8))
    model.register_buffer("bank", torch.randn(500_000, 8))
    precision, x, extra = mixed(model.cuda()), torch.randn(4, 8).cuda(), []
    for _ in range(24):
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        precision.backward(lambda: model(x))
        extra.append(cuda.max_memory_allocated() - before)
    assert min(extra[-4:]) < model.bank.nbytes / 4, f"{min(extra[-4:]):,} more bytes in a step"


# ---- What the caller has set, and what is the caller's


@device_case
def replay_keeps_the_default_device(mixed):
    with torch.device("cuda"):
        model = Net(lambda m, x: m.layer(x + torch.arange(8)), layer=nn.Linear(8, 8))
        precision, x = mixed(model, loss_scale={"init": 2.0**24}), torch.randn(4, 8)
        precision.backward(lambda: model(x).square().mean())
    assert kinds(precision) <= {"rescaled"}, kinds(precision)


@device_case
def replay_keeps_context_variables(mixed):
    """Backward runs on the device's thread, which has none of the caller's."""
    gain = contextvars.ContextVar("gain", default=1.0)
    gain.set(3.0)
    model = Net(lambda m, x: m.layer(x) * gain.get(), layer=nn.Linear(8, 8)).cuda()
    precision, x = mixed(model), torch.ones(8, device="cuda", requires_grad=True)
    with precision.autocast():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    share = (slope.norm() / (3 * model.layer.weight.sum(0)).norm()).item()
    assert abs(share - 1) < 0.01, f"{share:.2f} of the true gradient"


@device_case
def moved_after_wrap(mixed):
    """Only ``wrap`` takes its dtype from an autocast block."""
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), 1e6 * torch.randn(4, 8).cuda()
    precision = mixed(model, dtype="bf16") if mixed is MixedPrecision else mixed(model)
    with torch.autocast("cuda", torch.bfloat16):
        model.cuda()
        precision.backward(lambda: model(x).square().mean())
    assert not precision.promoted, "the first call ran in fp16"


@device_case
def kernel_constants_keep_their_dtype(mixed):
    """A quantised layer's kernel reads its scales as fp16. Only ``wrap`` can be undone."""
    model = nn.Linear(8, 8)
    model.register_buffer("scales", torch.ones(8).half())
    wrap(model.cuda())(torch.randn(4, 8, device="cuda")).sum().backward()
    assert unwrap(model).scales.dtype is torch.float16, "they are fp32 for good"
